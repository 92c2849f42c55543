"""Stand-ins for Google's storage and for the Hub, on loopback."""

import base64
import contextlib
import hashlib
import http.server
import json
import threading
from urllib.parse import parse_qs, unquote, urlsplit

import google_crc32c

COMMIT = "a" * 40


def files_under(folder, prefix=""):
    return {f"{prefix}{path.relative_to(folder)}": path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append((unquote(url.path), self.headers.get("Range")))
        self.answer(unquote(url.path), {key: values[0] for key, values in parse_qs(url.query).items()})

    do_HEAD = do_GET  # noqa: N815

    def reply(self, body, status=200, headers=(), cut_after=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut_after])


class Storage(Handler):
    """`server.files` is by `bucket/name`. Listings have two objects a page."""

    def answer(self, path, query):
        server = self.server
        if not path.startswith("/storage/v1/b/"):
            start = int(self.headers["Range"][len("bytes=") : -1]) if server.ranges else 0
            content = server.corrupt(server.files[path[1:]])[start:]
            return self.reply(content, 206 if server.ranges else 200, cut_after=server.cut_after(start))
        bucket, _, name = path.removeprefix("/storage/v1/b/").partition("/o")
        items = {
            key.partition("/")[2]: {
                "size": str(len(data)),
                "md5Hash": None if server.composite else base64.b64encode(hashlib.md5(data).digest()).decode(),
                "crc32c": base64.b64encode(google_crc32c.Checksum(data).digest()).decode(),
            }
            for key, data in server.files.items()
            if key.startswith(f"{bucket}/")
        }
        items = {key: {"name": key, **item} for key, item in items.items()}
        if name:
            return self.reply(items[name[1:]]) if name[1:] in items else self.reply({}, 404)
        listed, start = (
            [item for key, item in items.items() if key.startswith(query["prefix"])],
            int(query.get("pageToken", 0)),
        )
        more = {"nextPageToken": str(start + 2)} if start + 2 < len(listed) else {}
        return self.reply({"items": listed[start : start + 2], **more})


class Hub(Handler):
    """`server.files` is by repository, then by path. Datasets have the tag v2.1, and nothing has v9."""

    def answer(self, path, _query):
        parts = [part for part in path.split("/")[1:] if part not in ("api", "datasets", "models")]
        repository, verb, rest = "/".join(parts[:2]), parts[2] if parts[2:] else "revision", parts[4:]
        if (files := self.server.files.get(repository)) is None:
            return self.reply({}, 401, {"X-Error-Code": "RepoNotFound"})
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if verb == "refs":
            return self.reply(
                {"branches": [], "converts": [], "tags": [{"name": "v2.1", "ref": "", "targetCommit": COMMIT}]}
            )
        if verb == "revision" and parts[3:] == ["v9"]:
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        if verb == "revision":
            return self.reply({"id": repository, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]})
        if verb == "tree":
            return self.reply(
                [{"type": "file", "path": name, "size": len(files[name]), "oid": tags[name]} for name in files]
            )
        return self.reply(files["/".join(rest)], headers={"X-Repo-Commit": COMMIT, "ETag": tags["/".join(rest)]})


@contextlib.contextmanager
def serving(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.requests, server.composite = {}, [], False
        server.ranges, server.corrupt, server.cut_after = True, lambda data: data, lambda start: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
