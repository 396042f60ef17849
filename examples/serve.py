"""Serves one recurrent policy to many clients:  python examples/serve.py POLICY_FOLDER [PORT]

POST {"obs": ..., "reward": ..., "state": ...}, with the last answer's state, or with none at the
start of an episode. The answer is {"action": ..., "state": ...}. The server remembers nothing, so
clients cannot disturb each other. examples/clients.py has two of them.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

sys.path.insert(0, sys.argv[1])
from policy import load

policy = load()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        try:
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            step = policy.step(asked["obs"], asked.get("reward", 0.0), state=asked.get("state"))
        except (KeyError, TypeError, ValueError) as error:
            self.answer(400, {"error": str(error)})
            return
        self.answer(200, {"action": step.action, "state": step.state})

    def answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content, default=lambda array: array.tolist()).encode())

    def log_message(self, *details):
        pass


port = int(sys.argv[2]) if len(sys.argv) > 2 else 8000
server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
print(f"http://127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
