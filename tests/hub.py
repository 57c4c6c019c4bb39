"""A stand-in for the Hugging Face Hub on loopback, which serves one repository to the real client."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "1" * 40


@contextmanager
def serving(repository, files):
    """Gives its address, for HF_ENDPOINT, and the list of the files that are downloaded from it."""
    downloaded = []
    digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
    info = {"id": repository, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
    tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            name, status = path.rpartition("/")[2], 200
            if path.startswith(f"/api/models/{repository}"):
                content = json.dumps(tree if "/tree/" in path else info).encode()
            elif path.startswith(f"/{repository}/resolve/") and name in files:
                content = files[name]
                downloaded.extend([name] * (self.command == "GET"))
            else:
                content, status = b"", 404
            self.send_response(status)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{digests.get(name, COMMIT)}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", downloaded
        finally:
            server.shutdown()
