"""A small server that speaks as much of the Hub's protocol as the real client needs."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

TOKEN, READ_ONLY_TOKEN = "hf_writes_secret", "hf_reads_secret"
REPO = r"([\w.-]+/[\w.-]+|gpt2)"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.branches, self.private, self.blobs = {}, {}, {}  # branches: {(repo, name): files}
        self.sent, self.refuse = 0, {}  # refuse: {a part of the path: status}
        self.rate_limited = set()  # parts of paths that are refused once, with a time to wait
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def files(self, repo, revision):
        """A commit's id is its branch's name in hex."""
        name = bytes.fromhex(revision).decode().strip() if len(revision) == 40 else revision
        return self.branches[repo, name]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, body, status=200):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        if status == 429 and self.is_rate_limited:
            self.send_header("RateLimit", '"api";r=0;t=0')
        self.end_headers()
        self.wfile.write(data)
        self.server.sent += len(data)

    def route(self):
        path, token = unquote(urlparse(self.path).path), self.headers.get("Authorization", "")[7:]
        self.body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        refusals = [status for part, status in self.server.refuse.items() if part in path]
        self.is_rate_limited = {part for part in self.server.rate_limited if part in path}
        if self.is_rate_limited:
            self.server.rate_limited -= self.is_rate_limited
            refusals.append(429)
        if self.command == "POST" and token != TOKEN and "yaml" not in path:
            refusals.append(403 if token == READ_ONLY_TOKEN else 401)
        if refusals:
            return self.reply({"error": "no"}, refusals[0])
        try:
            handle, match = next(
                (h, m) for pattern, h in ROUTES.items() if (m := re.fullmatch(pattern, path))
            )
            handle(self, *match.groups())
        except (KeyError, StopIteration):
            self.reply({"error": "not found"}, 404)

    do_GET = do_POST = do_PUT = route

    def create(self):
        asked = json.loads(self.body)
        repo = f"{asked['organization']}/{asked['name']}"
        existed = repo in self.server.private
        self.server.private.setdefault(
            repo, asked.get("private", asked.get("visibility") == "private")
        )
        self.server.branches.setdefault((repo, "main"), {})
        self.reply({"url": f"{self.server.url}/{repo}"}, 409 if existed else 200)

    def branch(self, repo, name):
        self.server.branches.setdefault((repo, name), dict(self.server.files(repo, "main")))
        self.reply({})

    def info(self, repo, revision):
        self.server.files(repo, revision := revision or "main")
        self.reply({"id": repo, "sha": revision.ljust(20).encode().hex()})

    def tree(self, repo, revision):
        files = self.server.files(repo, revision)
        self.reply(
            [
                {"type": "file", "path": name, "size": len(data), "oid": "0"}
                for name, data in files.items()
            ]
        )

    def resolve(self, repo, revision, name):
        start, last = map(int, self.headers["Range"][6:].split("-"))
        self.reply(self.server.files(repo, revision)[name][start : last + 1], 206)

    def preupload(self):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        self.reply(
            {
                "files": [
                    {"path": path, "uploadMode": mode, "shouldIgnore": False}
                    for path, mode in modes.items()
                ]
            }
        )

    def batch(self):
        objects = json.loads(self.body)["objects"]
        for one in objects:
            if one["oid"] not in self.server.blobs:
                one["actions"] = {"upload": {"href": f"{self.server.url}/blob"}}
        self.reply({"objects": objects})

    def blob(self):
        self.server.blobs[hashlib.sha256(self.body).hexdigest()] = self.body
        self.reply({})

    def commit(self, repo, revision):
        files = self.server.files(repo, revision)
        for kind, value in (
            (line["key"], line["value"]) for line in map(json.loads, self.body.splitlines())
        ):
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                files[value["path"]] = (
                    self.server.blobs[value["oid"]]
                    if kind == "lfsFile"
                    else base64.b64decode(value["content"])
                )
        self.reply(
            {"commitUrl": f"{self.server.url}/{repo}/commit/{'c' * 40}", "commitOid": "c" * 40}
        )


ROUTES = {
    "/api/repos/create": Handler.create,
    "/api/validate-yaml": lambda handler: handler.reply({"errors": [], "warnings": []}),
    f"/api/models/{REPO}/branch/(.+)": Handler.branch,
    f"/api/models/{REPO}/tree/([^/]+)": Handler.tree,
    "/api/models/.+/preupload/.+": Handler.preupload,
    f"/api/models/{REPO}/commit/(.+)": Handler.commit,
    f"/api/models/{REPO}(?:/revision/(.+))?": Handler.info,
    r".+\.git/info/lfs/objects/batch": Handler.batch,
    "/blob": Handler.blob,
    f"/{REPO}/resolve/([^/]+)/(.+)": Handler.resolve,
}
