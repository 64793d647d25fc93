"""An example client for protocol.md. It keeps its state in memory, so each run is a new device.

    python3 client.py URL TOKEN SPACE TITLE

Creates a task, then prints the sorted titles of all tasks whenever they change, until killed.
"""

import http.client
import json
import sys
import time
import urllib.parse
import uuid

FATAL = {"sign_in_needed", "wrong_user", "space_not_granted", "upgrade_required", "too_large",
         "bad_request", "not_found"}


class Client:
    def __init__(self, url, token, space):
        self.url, self.token, self.space = urllib.parse.urlsplit(url), token, space
        self.device, self.position, self.marks = str(uuid.uuid4()), 0, []

    def post(self, name, body):
        """Returns the server's answer, or {} if there was none, and the seconds until a retry."""
        # http.client uses no proxy and follows no redirect.
        secure = self.url.scheme == "https"
        connect = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        link, request = connect(self.url.netloc, timeout=40), uuid.uuid4().hex
        body = {"space": self.space, "device": self.device, "marks": self.marks, **body}
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        try:
            path = f"{self.url.path.rstrip('/')}/v1/{name}?request={request}"
            link.request("POST", path, json.dumps(body).encode(), headers)
            response = link.getresponse()
            answer, after = json.load(response), response.getheader("Retry-After", "")
        except (OSError, ValueError, http.client.HTTPException):
            return {}, 1
        finally:
            link.close()
        ours = isinstance(answer, dict) and answer.get("request") == request
        return answer if ours else {}, int(after) if after.isdecimal() else 1

    def call(self, name, body):
        """Sends the same body until it has a result. Returns None if the server was restored."""
        while True:
            answer, delay = self.post(name, body)
            if "result" in answer:
                self.marks = [answer["result"]["mark"]]
                return answer["result"]
            error = answer.get("error", {})
            if error.get("code") == "history_diverged":
                self.marks = []
                return None
            if error.get("code") in FATAL:
                sys.exit(f"{error['code']}: {error['message']}")
            time.sleep(delay)

    def push(self, change):
        mutation = {"id": str(uuid.uuid4()), "change": change}
        write = {"position": self.position + 1, "mutations": [mutation]}
        while True:
            result = self.call("push", {"writes": [write]})
            answer = result["answers"][0] if result else "not_tried"
            if answer == "not_tried":
                time.sleep(1)
            elif "gap" in answer:
                write["position"] = answer["gap"]["position"] + 1
            else:
                break
        if "decided" in answer:
            self.position = write["position"]
        if "decided" not in answer or answer["decided"][0].get("refusal"):
            sys.exit(f"not delivered: {json.dumps(change)}: {json.dumps(answer)}")

    def follow(self, view):
        """Yields the view's records whenever it is complete and they have changed."""
        # Pages of one view, pulled one at a time, arrive in order: no versions need comparing.
        records, cursor, more, shown = {}, {}, True, None
        while True:
            pull = {"views": [{"view": view, **cursor}], "wait_ms": 0 if more else 25000}
            result = self.call("pull", pull)
            entry = result["views"][0] if result else {"reset_required": "history_diverged"}
            if "reset_required" in entry:
                if entry["reset_required"] == "history_diverged":
                    self.marks = []
                # What was last yielded stays on show until the new bootstrap is complete.
                records, cursor, more = {}, {}, True
                continue
            page = entry["page"]
            for record in page["records"]:
                records[record["type"], record["id"]] = record
            for gone in page["removed"] + page["deleted"]:
                records.pop((gone["type"], gone["id"]), None)
            cursor, more = {"cursor": page["cursor"]}, page["more"]
            if not more and records != shown:
                shown = dict(records)
                yield list(shown.values())


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit("usage: python3 client.py URL TOKEN SPACE TITLE")
    client, title = Client(*sys.argv[1:4]), sys.argv[4]
    client.push({"op": "create", "type": "task", "id": str(uuid.uuid4()), "set": {"title": title}})
    for tasks in client.follow({"type": "task"}):
        titles = [task["fields"]["title"] for task in tasks if "title" in task["fields"]]
        print(json.dumps(sorted(titles, key=str)), flush=True)
