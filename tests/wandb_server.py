"""A stand-in for W&B's server on loopback: as much of its protocol as the real client needs for a run."""

import base64
import gzip
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY, ENTITY = "0123456789" * 4, "team"


@dataclass
class Run:
    fields: dict = field(default_factory=dict)  # As the client names them: project, groupName, tags...
    lines: dict = field(default_factory=dict)  # Of each streamed file, by their offsets.
    exit_code: int | None = None
    stopped: bool = False  # The Stop button.

    def file(self, name):
        return [line for _, line in sorted(self.lines.get(f"wandb-{name}", {}).items())]

    @property
    def config(self):
        return {key: entry["value"] for key, entry in json.loads(self.fields["config"]).items()}

    @property
    def history(self):
        return [json.loads(line) for line in self.file("history.jsonl")]

    @property
    def rows(self):
        """The history without W&B's own keys."""
        return [{key: row[key] for key in row if key[0] != "_"} for row in self.history]

    @property
    def summary(self):
        return json.loads((self.file("summary.json") or ["{}"])[-1])


class Server:
    """`state` is "up", "refusing" (every key), "silent" (reads and never answers) or "down" (hangs up)."""

    def __init__(self):
        self.state, self.runs, self.requests = "up", {}, 0
        self.lock, self.closed = threading.Lock(), threading.Event()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.stand_in = self
        self._http.handle_error = lambda *_: None  # A client that has given up breaks the pipe.
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        """From now on its port refuses connections."""
        self.closed.set()
        self._http.shutdown()
        self._http.server_close()

    def graphql(self, query, given):
        if "upsertBucket" in query:
            name = given.get("name") or given["id"]
            inserted, run = name not in self.runs, self.runs.setdefault(name, Run())
            run.fields |= {key: value for key, value in given.items() if value is not None}
            return {"upsertBucket": {"bucket": self._bucket(name), "inserted": inserted}}
        if "RunResumeStatus" in query:
            return {"model": {"bucket": self._bucket(given["name"]) if given["name"] in self.runs else None}}
        if "RunStoppedStatus" in query:
            return {"project": {"run": {"stopped": self.runs[given["runId"]].stopped}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in given["files"]]
            return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        if "viewer" in query:
            return {"viewer": {"id": "1", "entity": ENTITY, "username": "user", "teams": {"edges": []}}}
        return {}

    def _bucket(self, name):
        run = self.runs[name]
        history, config = run.file("history.jsonl"), run.fields.get("config", "{}")
        return {
            "id": name,
            "name": name,
            "displayName": run.fields.get("displayName"),
            "project": {"id": "1", "name": run.fields["project"], "entity": {"id": "1", "name": ENTITY}},
            "config": config,
            "wandbConfig": json.dumps(json.loads(config).get("_wandb", {}).get("value", {})),
            "tags": run.fields.get("tags", []),
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(history),
            "historyTail": json.dumps(history[-1:]),
            "eventsLineCount": len(run.file("events.jsonl")),
            "eventsTail": "[]",
            "logLineCount": 0,
        }

    def stream(self, name, given):
        run = self.runs[name]
        for file, chunk in given.get("files", {}).items():
            run.lines.setdefault(file, {}).update(enumerate(chunk["content"], chunk["offset"]))
        if given.get("complete"):
            run.exit_code = given["exitcode"]
        return {"exitcode": None, "limits": {}, "stopped": run.stopped}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server.stand_in, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests += 1
        state = server.state
        if state == "silent":
            server.closed.wait()
        if state in ("silent", "down"):
            return
        if self.command == "PUT":
            return self._answer(200, {})
        login = "Basic " + base64.b64encode(f"api:{KEY}".encode()).decode()
        if state == "refusing" or self.headers["Authorization"] != login:
            return self._answer(401, {"errors": [{"message": "user is not logged in"}]})
        if not self.path.endswith(("/graphql", "/file_stream")):
            return self._answer(404, {})
        given = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        with server.lock:
            if self.path == "/graphql":
                answer = {"data": server.graphql(given["query"], given.get("variables") or {})}
            else:
                answer = server.stream(self.path.split("/")[-2], given)
        self._answer(200, answer)

    do_PUT = do_POST

    def _answer(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
