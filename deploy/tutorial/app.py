"""The sample app of docs/tutorial.md.

Usage: python3 app.py PORT TEXT [STATUS]

The app listens on loopback and responds to every GET with TEXT and STATUS (200 by default).
/health always responds with 200, so a broken release still passes its health check.
"""

import sys
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

PORT = int(sys.argv[1])
BODY = f"{sys.argv[2]}\n".encode()
STATUS = int(sys.argv[3]) if len(sys.argv) > 3 else 200


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200 if self.path == "/health" else STATUS)
        self.send_header("Content-Length", str(len(BODY)))
        self.end_headers()
        self.wfile.write(BODY)


ThreadingTCPServer.allow_reuse_address = True
ThreadingTCPServer(("127.0.0.1", PORT), Handler).serve_forever()
