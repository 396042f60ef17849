/* Plays CartPole with a policy that was extracted --c:

       cc -O2 -I POLICY_FOLDER examples/cartpole.c POLICY_FOLDER/policy.c -lm -o cartpole

   The physics are those of Barto, Sutton and Anderson (1983), with CartPole-v1's constants. */

#include <math.h>
#include <stdio.h>

#include "policy.h"

enum { POSITION, SPEED, ANGLE, SPIN };

static const int MOST_STEPS = 500;
static const float SECONDS = 0.02f, GRAVITY = 9.8f, PUSH = 10.0f;
static const float POLE_MASS = 0.1f, WHOLE_MASS = 1.1f, HALF_LENGTH = 0.5f;

static void advance(float *cart, float force)
{
    const float sine = sinf(cart[ANGLE]), cosine = cosf(cart[ANGLE]);
    const float swing = POLE_MASS * HALF_LENGTH * cart[SPIN] * cart[SPIN] * sine;
    const float drive = (force + swing) / WHOLE_MASS;
    const float inertia = HALF_LENGTH * (4.0f / 3.0f - POLE_MASS * cosine * cosine / WHOLE_MASS);
    const float turning = (GRAVITY * sine - cosine * drive) / inertia;

    cart[POSITION] += SECONDS * cart[SPEED];
    cart[SPEED] += SECONDS * (drive - POLE_MASS * HALF_LENGTH * turning * cosine / WHOLE_MASS);
    cart[ANGLE] += SECONDS * cart[SPIN];
    cart[SPIN] += SECONDS * turning;
}

static int has_failed(const float *cart)
{
    return fabsf(cart[POSITION]) > 2.4f || fabsf(cart[ANGLE]) > 0.2094f;
}

int main(void)
{
    float cart[POLICY_OBS_SIZE] = {0.01f, -0.02f, 0.03f, 0.04f};
    float action[POLICY_ACTION_SIZE];
    policy_state state;
    int steps = 0;

    policy_reset(&state);
    while (steps < MOST_STEPS && !has_failed(cart)) {
        const float reward = steps > 0 ? 1.0f : 0.0f;
        if (policy_act(&state, cart, reward, NULL, action) != 0)
            return 1;
        advance(cart, action[0] == 1.0f ? PUSH : -PUSH);
        steps++;
    }
    printf("CartPole return: %d of %d\n", steps, MOST_STEPS);
    return 0;
}
