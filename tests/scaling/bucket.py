"""A stand-in for Cloud Storage's JSON API, on the loopback address, with one bucket in memory."""

import email
import http.server
import itertools
import json
import re
from urllib.parse import parse_qsl, quote, unquote, urlsplit


class Bucket(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.generations, self.counter = {}, {}, itertools.count(2)
        self.authorised = False
        self.url = f"http://127.0.0.1:{self.server_port}"

    def about(self, name):
        size, generation = str(len(self.objects[name])), str(self.generations.get(name, 1))
        about = {"kind": "storage#object", "bucket": "bucket", "name": name, "size": size}
        return about | {"generation": generation, "updated": "2025-01-01T00:00:00.000Z"}


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def handle_any(self):
        self.server.authorised |= "Authorization" in self.headers
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        address = urlsplit(self.path)
        query, objects = dict(parse_qsl(address.query)), self.server.objects
        found = re.search(r"/b/bucket(/o)?/?(.*)", address.path)
        name = unquote(found[2]) if found else None
        if found and address.path.startswith("/upload"):
            self.upload(query, body)
        elif found and not name:
            self.reply(
                self.listing(query) if found[1] else {"kind": "storage#bucket", "name": "bucket"}
            )
        elif name not in objects:
            self.reply({"error": {"code": 404, "message": "Not Found"}}, 404)
        elif self.command == "DELETE":
            del objects[name]
            self.reply(b"", 204)
        elif query.get("alt") == "media":
            self.download(name)
        else:
            self.reply(self.server.about(name))

    do_GET = do_POST = do_PUT = do_DELETE = handle_any

    def listing(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for name in sorted(name for name in list(self.server.objects) if name.startswith(prefix)):
            head, slash, _ = name.removeprefix(prefix).partition("/")
            if slash and query.get("delimiter"):
                folders.add(f"{prefix}{head}/")
            else:
                items.append(self.server.about(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def download(self, name):
        data, headers = (
            self.server.objects[name],
            {"x-goog-generation": self.server.about(name)["generation"]},
        )
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.reply(data, headers=headers)
        start, stop = int(wanted[1]), min(int(wanted[2] or len(data)) + 1, len(data))
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        self.reply(data[start:stop], 206, headers)

    def upload(self, query, body):
        if query.get("uploadType") == "resumable":
            name = quote(query.get("name") or json.loads(body)["name"], safe="")
            place = f"{self.server.url}/upload/storage/v1/b/bucket/o?upload_id=1&name={name}"
            return self.reply({}, headers={"Location": place})
        name = query.get("name")
        if query.get("uploadType") == "multipart":
            header = f"Content-Type: {self.headers['Content-Type']}\n\n".encode()
            about, content = email.message_from_bytes(header + body).get_payload()
            name, body = json.loads(about.get_payload())["name"], content.get_payload(decode=True)
        self.server.objects[name], self.server.generations[name] = body, next(self.server.counter)
        self.reply(self.server.about(name))

    def reply(self, content, status=200, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        if not isinstance(content, bytes):
            self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(data)
