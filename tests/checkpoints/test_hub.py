"""Models by name, from a stand-in for the hub on this machine."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

from tests.checkpoints.test_loading import save

pytestmark = pytest.mark.thorough
COMMIT = "a" * 40
LOAD = """
import sys, specjax
for name in sys.argv[1:]:
    try:
        print(specjax.load_model(name, "float32").vocab_size)
    except specjax.InputError as error:
        print(error)
"""


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        if "/misspelt" in path:
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if "/tree/" in path:
            listed = [{"type": "file", "path": n, "size": len(files[n]), "oid": n} for n in files]
            return self.reply(200, json.dumps(listed).encode())
        if path.startswith("/api/"):
            about = {"id": "x/y", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            return self.reply(200, json.dumps(about).encode())
        if "/gated/" in path:
            return self.reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
        content = files[path.rpartition("/")[2]]
        tag = hashlib.sha256(content).hexdigest()
        return self.reply(200, content, {"X-Repo-Commit": COMMIT, "ETag": f'"{tag}"'})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))


def test_split_gated_and_misspelt_names_and_then_no_connection(tmp_path):
    folder = save(tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "part_one.safetensors")
    index = {"weight_map": {"any": "part_one.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    def load(*names):
        kept = {k: v for k, v in os.environ.items() if not k.upper().endswith("_PROXY")}
        kept = {name: value for name, value in kept.items() if not name.startswith("HF_")}
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": tmp_path / "hf"}
        command = [sys.executable, "-c", LOAD, *names]
        return subprocess.check_output(command, env=kept | own, text=True).splitlines()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {file.name: file.read_bytes() for file in folder.iterdir()}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        split, gated, misspelt = load("x/split", "x/gated", "x/misspelt")
        server.shutdown()
    assert split == "12"
    assert "'x/gated' is gated: accept its terms" in gated
    assert "unknown model 'x/misspelt'" in misspelt

    cached, never_seen = load("x/split", "x/other")
    assert cached == "12"
    assert "Check the spelling and the connection" in never_seen
