"""moto's S3 on 127.0.0.1, behind a layer that counts bytes and injects faults."""

import logging
import socket
import threading

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


class S3:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.moto = DomainDispatcherApplication(create_backend_app)
        self.reset()
        self.server = make_server("127.0.0.1", 0, self, threaded=True)
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server.port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def reset(self):
        self.requests, self.sent = [], 0
        self.fault = lambda request: None  # or "503 Slow Down", "403 Forbidden", "drop", "mute"

    def __call__(self, environ, start_response):
        request = f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}?{environ['QUERY_STRING']}"
        self.requests.append(request)
        fault = self.fault(request)
        if fault and fault not in ("drop", "mute"):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response(fault, [("Content-Type", "application/xml")])
            code = "SlowDown" if fault.startswith("503") else "AccessDenied"
            yield f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            return
        body = b"".join(self.moto(environ, start_response))
        self.sent += len(body)
        if fault != "mute":  # which does the work, and loses the whole answer
            yield body[: len(body) // 2] if fault else body
        if fault:
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
