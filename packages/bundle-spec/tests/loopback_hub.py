"""A stand-in for the Hugging Face Hub, on a loopback port, for the real client to talk to."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import loopback_xet

TOKEN = "hf_loopbackOnlyTestToken"
XET_TOKEN = "xet_loopbackOnlyTestToken"
_REPOSITORY = r"([^/]+/[^/]+)"


class RefusalError(Exception):
    def __init__(self, status, message="", **headers):
        self.status = status
        self.headers = {"X-Error-Message": message, **headers}


def _not_found(code, status=404):
    return RefusalError(status, code, **{"X-Error-Code": code})


def _sha256(data):
    return hashlib.sha256(data).hexdigest()


def _git_id(data):
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


def _is_large(path):
    return path.endswith((".bin", ".mlmodel", ".npy", ".model"))


@dataclass
class Repository:
    private: bool = False
    commits: dict = field(default_factory=dict)  # id -> {path: bytes}
    parents: dict = field(default_factory=dict)
    branches: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)

    def resolve(self, revision):
        commit = self.branches.get(revision) or self.tags.get(revision) or revision
        if commit not in self.commits:
            raise _not_found("RevisionNotFound")
        return commit

    def files(self, revision="main"):
        return dict(self.commits[self.resolve(revision)])

    def commit(self, files, branch="main"):
        commit = _git_id(repr((len(self.commits), files)).encode())
        self.commits[commit], self.parents[commit] = files, self.branches.get(branch)
        self.branches[branch] = commit
        return commit


class LoopbackHub:
    """`intercept` makes chosen requests fail, and `requests` logs them all."""

    def __init__(self):
        self.reset()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def reset(self):
        self.repositories, self.objects, self.requests, self.interceptions = {}, {}, [], []
        self.xorbs, self.card_errors = {}, []

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def add(self, name, files=(), private=False):
        repository = self.repositories[name] = Repository(private)
        repository.commit({".gitattributes": b"*.bin filter=lfs\n", **dict(files)})
        return repository

    def intercept(self, pattern, action, times=10**6):
        """`action` is a status, a `RefusalError`, a function to call first, or one of four words.

        "drop" hangs up at once, "lose" after doing the work, and "cut" half way through the answer.
        "corrupt" changes its bytes.
        """
        self.interceptions.append([re.compile(pattern), action, times])

    def action_for(self, line):
        for entry in self.interceptions:
            if entry[0].search(line) and entry[2] > 0:
                entry[2] -= 1
                return entry[1]
        return None

    @property
    def writes(self):
        return [line for line in self.requests if not line.startswith(("GET", "HEAD"))]

    @property
    def downloads(self):
        return [
            line.split("/", 5)[5] for line in self.requests if re.match("GET .*/resolve/", line)
        ]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def serve(self):
        self.hub = self.server.hub
        self.body = self.read_body()
        line = f"{self.command} {urlsplit(self.path).path}"
        ranged = f" {self.headers['Range']}" if "Range" in self.headers else ""
        self.hub.requests.append(unquote(line) + ranged)
        if line.startswith("GET") and "/resolve/" in line and _is_large(line):  # on to its storage
            self.send_response(302)
            self.send_header("Location", self.path.replace("/resolve/", "/stored/", 1))
            self.end_headers()
            return
        action = self.hub.action_for(unquote(line))
        if action == "drop":
            return
        if callable(action):
            action()
        try:
            if isinstance(action, RefusalError):
                raise action
            if isinstance(action, int):
                raise RefusalError(action, f"refused {self.headers['Authorization']}")
            status, headers, body = self.route(line)
        except RefusalError as refusal:
            status, headers, body = refusal.status, refusal.headers, b"{}"
        if action == "lose":
            return
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        body = body[::-1] if action == "corrupt" else body
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if action == "cut" else body)

    do_GET = do_HEAD = do_POST = do_PUT = serve  # noqa: N815

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:size]
        self.rfile.readline()
        return body

    def route(self, line):
        api = f"/api/models/{_REPOSITORY}"
        routes = {
            f"GET {api}/revision/(.+)": self.info,
            f"GET {api}/tree/(.+)": self.tree,
            f"GET {api}/refs": self.refs,
            f"(?:GET|HEAD) /{_REPOSITORY}/(?:resolve|stored)/([^/]+)/(.+)": self.download,
            f"POST {api}/branch/(.+)": self.branch,
            f"POST {api}/tag/(.+)": self.tag,
            f"POST {api}/preupload/(.+)": self.preupload,
            f"POST {api}/commit/(.+)": self.commit,
            f"POST /{_REPOSITORY}\\.git/info/lfs/objects/batch": self.batch,
            "PUT /objects/(.+)": self.store,
            "POST /api/repos/create": self.create,
            "POST /api/validate-yaml": self.check_card,
            f"GET {api}/xet-write-token/.+": self.xet_token,
            "POST /xet/v1/xorbs/default/(.+)": self.xorb,
            "POST /xet/v1/shards": self.shard,
        }
        if " /xet/" in line:
            if self.headers["Authorization"] != f"Bearer {XET_TOKEN}":
                raise RefusalError(401, "Invalid Xet token")
        elif self.command == "POST" and "validate-yaml" not in line and not self.is_signed_in():
            raise RefusalError(401, "Invalid credentials in Authorization header")
        for pattern, answer in routes.items():
            if match := re.fullmatch(pattern, line):
                result = answer(*map(unquote, match.groups()))
                return result if type(result) is tuple else (200, {}, json.dumps(result).encode())
        raise RefusalError(404, "no such route")

    def is_signed_in(self):
        return self.headers["Authorization"] == f"Bearer {TOKEN}"

    def repository(self, name):
        if self.headers["Authorization"] and not self.is_signed_in():
            raise RefusalError(401, "Invalid credentials in Authorization header")
        found = self.hub.repositories.get(name)
        if found is None or (found.private and not self.is_signed_in()):
            raise _not_found("RepoNotFound", 404 if self.is_signed_in() else 401)
        return found

    def info(self, name, revision):
        repository = self.repository(name)
        return {"id": name, "sha": repository.resolve(revision), "private": repository.private}

    def tree(self, name, revision):
        files = self.repository(name).files(revision)
        folders = {path.rpartition("/")[0] for path in files} - {""}
        entries = [{"type": "directory", "path": path, "oid": "0" * 40} for path in folders]
        for path, data in files.items():
            entry = {"type": "file", "path": path, "size": len(data), "oid": _git_id(data)}
            if _is_large(path):
                lfs = {"oid": _sha256(data), "size": len(data), "pointerSize": 130}
                entry |= {"lfs": lfs, "oid": _git_id(b"a pointer")}
            entries.append(entry)
        return entries

    def refs(self, name):
        def listed(refs):
            return [{"name": key, "ref": key, "targetCommit": id} for key, id in refs.items()]

        found = self.repository(name)
        return {"branches": listed(found.branches), "tags": listed(found.tags), "converts": []}

    def download(self, name, revision, path):
        data = self.repository(name).files(revision).get(path)
        if data is None:
            raise _not_found("EntryNotFound")
        if "Range" not in self.headers:
            return 200, {"ETag": _git_id(data), "X-Repo-Commit": revision}, data
        start = int(re.fullmatch(r"bytes=(\d+)-", self.headers["Range"])[1])
        return 206, {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"}, data[start:]

    def create(self):
        request = json.loads(self.body)
        name = f"{request['organization']}/{request['name']}"
        if name in self.hub.repositories:
            raise RefusalError(409, "It exists")
        self.hub.add(name, private=request.get("private") or request.get("visibility") == "private")
        return {"url": f"{self.hub.url}/{name}"}

    def branch(self, name, branch):
        found = self.repository(name)
        if branch in found.branches:
            raise RefusalError(409, "Reference already exists")
        found.branches[branch] = found.resolve(json.loads(self.body)["startingPoint"])

    def tag(self, name, revision):
        found, tag = self.repository(name), json.loads(self.body)["tag"]
        if tag in found.tags:
            raise RefusalError(409, "Reference already exists")
        found.tags[tag] = found.resolve(revision)

    def preupload(self, name, revision):
        request, files = json.loads(self.body), self.repository(name).files(revision)
        ignored = request.get("gitIgnore", files.get(".gitignore", b"").decode()).split()
        return {
            "files": [
                {
                    "path": each["path"],
                    "uploadMode": "lfs" if _is_large(each["path"]) else "regular",
                    "shouldIgnore": each["path"] in ignored,
                }
                for each in request["files"]
            ]
        }

    def batch(self, _):
        objects = json.loads(self.body)["objects"]
        for each in objects:
            if each["oid"] not in self.hub.objects:
                each["actions"] = {"upload": {"href": f"{self.hub.url}/objects/{each['oid']}"}}
        return {"objects": objects}

    def store(self, oid):
        if _sha256(self.body) != oid:
            raise RefusalError(400, "The content does not have that hash")
        self.hub.objects[oid] = self.body

    def check_card(self):
        errors = [{"message": message} for message in self.hub.card_errors]
        return 400 if errors else 200, {}, json.dumps({"errors": errors}).encode()

    def xet_token(self, name):
        self.repository(name)
        return {"casUrl": f"{self.hub.url}/xet", "accessToken": XET_TOKEN, "exp": 2**32}

    def xorb(self, name):
        self.hub.xorbs[name] = loopback_xet.chunks_of(self.body)
        return {"was_inserted": True}

    def shard(self):
        for data in loopback_xet.files_of(self.body, self.hub.xorbs):
            self.hub.objects[_sha256(data)] = data
        return {"result": 1}

    def commit(self, name, branch):
        found = self.repository(name)
        files = found.files(branch)
        for item in map(json.loads, self.body.splitlines()):
            key, value = item["key"], item["value"]
            if key == "header" and value.get("parentCommit") not in (None, found.branches[branch]):
                raise RefusalError(412, "A commit has happened since")
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                files[value["path"]] = self.hub.objects[value["oid"]]
            elif key == "deletedFile":
                del files[value["path"]]
        commit = found.commit(files, branch)
        return {"commitOid": commit, "commitUrl": f"{self.hub.url}/{name}/commit/{commit}"}
