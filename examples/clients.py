"""Two clients of examples/serve.py at once:  python examples/clients.py URL RECORDED.json

Each sends the observations of one recorded episode, and prints the actions that it gets.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit


def ask(question):
    connection = HTTPConnection(urlsplit(sys.argv[1]).netloc)
    connection.request("POST", "/", json.dumps(question))
    return json.load(connection.getresponse())


def play(episode):
    actions, state = [], None
    for step in episode:
        answer = ask({"obs": step["obs"], "reward": step.get("reward", 0.0), "state": state})
        actions.append(answer["action"])
        state = answer["state"]
    return actions


episodes = json.loads(Path(sys.argv[2]).read_text())["episodes"]
with ThreadPoolExecutor(2) as clients:
    for actions in clients.map(play, episodes[:2]):
        print(json.dumps(actions))
