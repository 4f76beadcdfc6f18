"""A loopback relay to the test S3 server that fails some requests, as a busy one would."""

import http.client
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ERRORS = {"InternalError": 500, "SlowDown": 503, "AccessDenied": 403}


@contextmanager
def relay(endpoint, fault_for):
    """Yield its URL. `fault_for(method, path)` gives None, a key of ERRORS, "drop", "lose" or "cut".

    "drop" hangs up at once, "lose" after the server has acted, and "cut" halfway through the answer.
    """

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            fault = fault_for(self.command, self.path)
            self.close_connection = fault is not None
            if fault in ERRORS:
                text = f"<Error><Code>{fault}</Code><Message>{fault}</Message></Error>".encode()
                self.answer(ERRORS[fault], [("Content-Length", len(text)), ("Connection", "close")], text)
            elif fault != "drop":
                server = http.client.HTTPConnection(endpoint.removeprefix("http://"))
                headers = {name: value for name, value in self.headers.items() if name != "Expect"}
                server.request(self.command, self.path, body, headers)
                response = server.getresponse()
                content = response.read()
                server.close()
                if fault != "lose":
                    sent = content[: len(content) // 2] if fault == "cut" else content
                    self.answer(response.status, response.getheaders(), sent)

        def answer(self, status, headers, content):
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
