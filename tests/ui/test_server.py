"""The command and its server, with no browser."""

import json
import os
import re
import stat
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import psutil

from tests.support import manifests, until
from tests.support.backends import refusal
from tests.ui.driver import serving


def send(url, path, method="GET", form=None, **headers):
    """Return the response to a request for a path of the URL's server, and its text."""
    connection = HTTPConnection(urlsplit(url).netloc)
    try:
        form_type = {"Content-Type": "application/x-www-form-urlencoded"} if form else {}
        connection.request(method, path, form and urlencode(form), form_type | headers)
        response = connection.getresponse()
        return response, response.read().decode()
    finally:
        connection.close()


def until_shown(url, path, words):
    return until(lambda: words in (answer := send(url, urlsplit(url).path + path))[1] and answer, words)


def test_only_a_request_with_the_token_host_and_origin_gets_anything(local):
    local.apply(manifests.job("secret", worker=local.role("gate never")))
    form = {"uid": local.until_state("Running", "secret").uid}
    with serving() as server:
        url, parts = server.url, urlsplit(server.url)
        root, origin, port = parts.path, f"http://{parts.netloc}", parts.port
        assert re.fullmatch("/[0-9a-f]{32}/", root)
        listeners = (each for each in psutil.Process(server.process.pid).net_connections() if not each.raddr)
        assert [each.laddr for each in listeners] == [("127.0.0.1", port)]
        response, _ = until_shown(url, "", "secret")
        assert "script-src 'self';" in response.headers["Content-Security-Policy"]
        assert (response.headers["Cache-Control"], response.headers["Set-Cookie"]) == ("no-store", None)
        assert send(url, root, Host=f"localhost:{port}")[0].status == 200

        job = "jobs/default/secret"
        wrong_roots = ("/", f"{root[:-2]}/", f"{root[:-1]}0/", f"/{'0' * 32}/", "/%C3%A9/")
        wrong_headers = (
            {"Host": f"rebound.invalid:{port}", "Origin": f"http://rebound.invalid:{port}"},
            {"Host": f"rebound.invalid:{port}"},
            {"Host": "127.0.0.1:1"},
            *({"Origin": each} for each in ("http://other.invalid", "http://127.0.0.1:1", "null", "")),
        )
        cases = [(each, {"Origin": origin}) for each in wrong_roots] + [
            (root, each) for each in wrong_headers
        ]
        paths = ("", "nodes", job, f"{job}/ranks", f"{job}/logs", "static/page.css", "nothing")
        answers = [send(url, start + path, **headers) for start, headers in cases for path in paths]
        for start, headers in (*cases, (root, {})):
            answers += [
                send(url, f"{start}{job}/{action}", "POST", form, **headers)
                for action in ("suspend", "delete")
            ]
        refused = 403, "Open the address that 'torchrelay ui' printed.\n"
        assert {(response.status, text) for response, text in answers} == {refused}

        assert send(url, f"{root}{job}/delete?{urlencode(form)}")[0].status == 405
        assert send(url, f"{root}static/../server.py")[0].status in (403, 404)
        of_an_older_job = send(url, f"{root}{job}/delete", "POST", {"uid": "older"}, Origin=origin)
        assert "has been replaced" in of_an_older_job[1]
        assert local.job("secret").state == "Running"
        assert send(url, f"{root}{job}/delete", "POST", form, Origin=origin)[1] == "Deleted secret"


def test_bad_input_gets_one_line(local):
    local.apply(manifests.job(worker=local.role("echo done")))
    local.until_state("Succeeded")
    with serving() as server:
        url, port = server.url, urlsplit(server.url).port
        for path, status, words in (
            ("?page=x", 400, "give a whole number"),
            ("?page=99&sort=nothing&state=Succeeded", 200, "train"),
            ("jobs/default/train/logs?rank=-1", 400, "give a whole number"),
            ("jobs/default/train/logs?rank=7", 200, "has no rank 7"),
            ("jobs/default/train/logs?attempt=2", 200, "is not supervised"),
            ("jobs/default/train~1", 404, "not found"),
            ("jobs/default/%2Ftrain", 404, "not found"),
            ("jobs/other/train", 404, "start it with -A"),
        ):
            assert until_shown(url, path, words)[0].status == status, path
        assert "choose another --port" in refusal("ui", f"--port={port}")
        assert "choose another --port" in refusal("ui", "--port=70000")


def test_the_browser_gets_the_token_in_a_private_file(local):
    browser = local.folder / "browser"
    browser.write_text('#!/bin/sh\necho "$@" > "$0.arguments"\n')
    browser.chmod(0o700)
    with serving("--open", env=os.environ | {"BROWSER": str(browser)}) as server:
        [argument] = until(lambda: local.lines("browser.arguments"))
        file = Path(urlsplit(argument).path)
        assert server.url in file.read_text()
        assert stat.S_IMODE(file.parent.stat().st_mode) == 0o700
        server.stop()
        assert not file.parent.exists()


def test_an_isolating_namespace_hides_other_users_jobs(idle_cluster):
    cluster = idle_cluster
    cluster.lab.kubectl("label", "namespace", cluster.namespace, "arena.kubeflow.org/isolate-user=true")

    def create(name, labels):
        job = manifests.job(name, master=manifests.role())
        cluster.kubectl(
            "create", "-f", "-", input=json.dumps(job | {"metadata": {"name": name, "labels": labels}})
        )

    create("hers-before", {"arena.kubeflow.org/uid": "ada"})
    with serving() as server:
        until_shown(server.url, "", "No jobs yet")
        create("hers-after", {"arena.kubeflow.org/uid": "ada"})
        create("unmarked", {})
        assert "hers" not in until_shown(server.url, "", "unmarked")[1]


def test_the_dashboard_starts(blocks, local):
    command = blocks.start("torchrelay ui")
    output = until(lambda: "Ctrl-C" in command.output and command.output)
    url = output.split()[0]
    blocks.fill(PORT=str(urlsplit(url).port), TOKEN=urlsplit(url).path.strip("/"))
    blocks.shows(output)
    until_shown(url, "", "No jobs yet")
