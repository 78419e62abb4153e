"""A hub with one repository, on a local port, for the real `huggingface_hub` to talk to."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME, COMMIT = "owner/model", "a" * 40


class MockHub(ThreadingHTTPServer):
    """`files` holds each file's JSON or bytes. `faults` maps a path's end to the (status, headers) that it gets first.

    An end may begin with a method, as in "GET config.json". A status of None drops the connection.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.faults, self.requests, self.downloaded = {}, {}, [], []
        self.marks_absent_files = True
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def answer(self, method, path):
        if NAME in path:
            self.requests.append(path)
        for end, faults in self.faults.items():
            if path.endswith(end.removeprefix(f"{method} ")) and faults:
                return *faults.pop(0), b""
        if path.startswith(f"/api/models/{NAME}/revision/"):
            listing = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": file} for file in self.files]}
            return 200, {}, json.dumps(listing).encode()
        if path.startswith(f"/api/models/{NAME}/tree/"):
            tree = [{"type": "file", "path": file, "size": 1, "oid": COMMIT} for file in self.files]
            return 200, {}, json.dumps(tree).encode()
        file = unquote(path.removeprefix(f"/{NAME}/resolve/").partition("/")[2])
        if file not in self.files:
            headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
            return 404, headers if self.marks_absent_files else {}, b""
        if method == "GET":
            self.downloaded.append(file)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(file.encode()).hexdigest()}
        content = self.files[file]
        return 200, headers, content if isinstance(content, bytes) else json.dumps(content).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.answer(self.command, urlsplit(self.path).path)
        if status is None:
            return
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
