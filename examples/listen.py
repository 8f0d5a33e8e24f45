"""Prints each message that arrives on a loopback port: `python examples/listen.py 9000`."""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer


class Listener(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        print(ascii(self.headers["webhook-id"]), body, flush=True)
        self.send_response(204)
        self.end_headers()


if __name__ == "__main__":
    with HTTPServer(("127.0.0.1", int(sys.argv[1])), Listener) as server:
        print("listening on port", server.server_port, flush=True)
        server.serve_forever()
