"""A Hub on loopback, with as much of its HTTP interface as the client needs to download."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse


def digest(content):
    return hashlib.sha1(content, usedforsecurity=False).hexdigest()


@contextlib.contextmanager
def serving(repositories):
    """`repositories[name][branch]` maps paths to bytes. Gives the address and the paths fetched."""
    fetched = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.unquote(self.path.partition("?")[0])
            form = r"(?:/api/models)?/(\w+/[\w-]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
            name, kind, revision, file = re.fullmatch(form, path).groups()
            commits = {digest(b.encode()): f for b, f in repositories.get(name, {}).items()}
            commit = revision if revision in commits else digest((revision or "main").encode())
            if commit not in commits:
                code = "RevisionNotFound" if commits else "RepoNotFound"
                return self.reply(b"", 404, **{"X-Error-Code": code})
            files = commits[commit]
            if kind == "resolve":
                fetched.extend([file] * (self.command == "GET"))
                return self.reply(
                    files[file], ETag=f'"{digest(files[file])}"', **{"X-Repo-Commit": commit}
                )
            tree = [
                {"type": "file", "path": p, "size": len(c), "oid": digest(c)}
                for p, c in files.items()
            ]
            return self.reply(
                json.dumps(tree if kind == "tree" else {"id": name, "sha": commit}).encode()
            )

        def do_HEAD(self):
            self.do_GET()

        def reply(self, content, status=200, **headers):
            self.send_response(status)
            for key, value in {"Content-Length": len(content), **headers}.items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(content * (self.command == "GET"))

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", fetched
        server.shutdown()
