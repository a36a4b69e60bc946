"""As much of the Hub as publishing and loading need, on loopback."""

import base64
import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

TOKEN = "hf_may_write"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.private = {}, set()
        self.needs_token = False
        self.commits = {}

    def files_at(self, name, revision):
        """An earlier commit's files, or else the newest."""
        return self.commits.get((name, revision), self.repositories.get(name, {}))


def commit_of(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


@contextmanager
def running_hub(home):
    """The hub, and the environment of a process that uses it."""
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        yield hub, environment | {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_HUB_DISABLE_XET": "1"}
        hub.shutdown()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        body, path = self.rfile.read(int(self.headers["Content-Length"])), urlparse(self.path).path
        if path == "/api/validate-yaml":
            self.reply({})
        elif self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply({"error": "You may not write here"}, 403)
        elif path == "/api/repos/create":
            name = "{organization}/{name}".format(**json.loads(body))
            if name[-3:].isdigit():  # a repository that is named after the status to fail with
                self.reply({"error": "Not now"}, int(name[-3:]))
                return
            is_private = json.loads(body).get("private") or json.loads(body).get("visibility") == "private"
            if name not in self.server.repositories and is_private:
                self.server.private.add(name)
            self.server.repositories.setdefault(name, {})
            self.reply({"url": f"{self.server.url}/{name}"})
        elif "/preupload/" in path:
            files = json.loads(body)["files"]
            self.reply(
                {"files": [{"path": one["path"], "uploadMode": "regular", "shouldIgnore": False} for one in files]}
            )
        else:
            name = re.fullmatch(r"/api/models/(.*)/commit/main", path)[1]
            files = self.server.repositories[name]
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            commit = commit_of(files)
            self.server.commits[name, commit] = dict(files)
            self.reply({"commitUrl": f"{self.server.url}/{name}/commit/{commit}", "commitOid": commit})

    def do_GET(self):
        path = unquote(urlparse(self.path).path).removeprefix("/api/models")
        name, action, revision, file = re.fullmatch(r"/([^/]+/[^/]+)(?:/([^/]+)/([^/]+)/?(.*))?|.*", path).groups()
        files = self.server.files_at(name, revision)
        commit = commit_of(files)
        is_closed = self.server.needs_token or (name or "").endswith("-closed")
        if is_closed and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply({"error": "Log in"}, 401, X_Error_Code="RepoNotFound")
        elif action in (None, "revision"):
            self.reply(
                {
                    "id": name,
                    "sha": commit,
                    "private": name in self.server.private,
                    "siblings": [{"rfilename": one} for one in files],
                }
            )
        elif action == "tree" and not file:
            self.reply([{"type": "file", "path": one, "size": len(files[one]), "oid": commit} for one in files])
        elif file in files:
            self.reply(files[file], ETag=hashlib.sha1(files[file]).hexdigest(), X_Repo_Commit=commit)
        else:
            self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)

    do_HEAD = do_GET
