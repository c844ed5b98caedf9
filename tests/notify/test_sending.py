"""What real mail and HTTP servers receive, and what is said when they refuse or hang."""

import asyncio
import json
import re
import sys

import pytest
from apprise.plugins.slack import NotifySlack

from dispatcher.config import ConfigError, load_config
from dispatcher.config.targets import target_of
from dispatcher.model.notifications import Message
from dispatcher.notify import text
from dispatcher.notify.sender import Sender
from dispatcher.notify.sending_process import send
from tests.support.receivers import PASSWORD
from tests.support.system import free_port

MARKUP = "<!channel> <@U1> @everyone <https://x.example|pay> [pay](https://x.example) <b>é</b>"


def test_mail_is_plain_text_and_a_name_adds_no_header(mail_server):
    title = text.line("fit\nBcc: eve@lab.example\u2028é")
    assert send(mail_server.url("ann"), "=?utf-8?q?x=0AY?=", "b", "info") is None
    assert "\n" not in mail_server.mails.pop()["Subject"]
    assert send(mail_server.url("ann"), title, f"{MARKUP}\n.\nend", "failure") is None
    (mail,) = mail_server.mails
    assert (mail.recipients, mail["Bcc"]) == (["ann@lab.example"], None)
    assert mail["Subject"] == "fit Bcc: eve@lab.example é"
    assert mail.get_content_type() == "text/plain"
    assert mail.get_content().splitlines() == [MARKUP, ".", "end"]


def test_slack_gets_no_mention_and_no_disguised_link(webhooks, monkeypatch):
    address = f"http://127.0.0.1:{webhooks.server_port}/slack"
    monkeypatch.setattr(NotifySlack, "webhook_url", address)  # No URL can name another host.
    assert (
        send("slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ", MARKUP, MARKUP, "info") is None
    )
    (post,) = webhooks.got("slack")
    assert post["mrkdwn"] is False and "icon_url" not in post
    for shown in (post["attachments"][0][key] for key in ("title", "text")):
        assert "&lt;b&gt;é" in shown and not re.search(r"[<>]|@\w|\]\(", shown)


def test_a_webhook_gets_the_same_words_without_their_power(webhooks):
    assert send(webhooks.url("hook"), "t", f"{MARKUP} ann@lab.example <module>", "success") is None
    (post,) = webhooks.got("hook")
    assert post["type"] == "success" and post["message"].endswith(" ann@lab.example <module>")
    assert post["message"].replace("\u200b", "").startswith(MARKUP)
    assert not re.search(r"<!|<@U|@everyone|<https|\]\(", post["message"])


def test_a_refusal_is_explained_without_the_url(mail_server, webhooks):
    webhooks.statuses["gone"] = 404
    causes = {
        mail_server.url("ann", "wrong"): "the mail server refused the user or the password",
        mail_server.url("ann").replace("mailto", "mailtos"): "does not offer STARTTLS",
        webhooks.url("gone"): "it answered with HTTP status 404",
        webhooks.url("x").replace("json", "jsons"): "the TLS handshake failed",
        f"json://127.0.0.1:{free_port()}/{PASSWORD}": "connection refused",
    }
    for url, cause in causes.items():
        error = send(url, "t", "b", "info")
        assert cause in error and PASSWORD not in error


async def test_a_send_that_hangs_is_ended_and_a_dead_sending_process_is_replaced(webhooks):
    webhooks.hanging.add("slow")
    message, sender = Message("test", "info", "t", "b"), Sender(timeout=0.3)
    try:
        error = await sender.send(target_of(webhooks.url("slow")), message)
        assert error == "it did not answer in time"
        sender._process.kill()
        await asyncio.wait([sender._reader])
        sender._timeout = 60
        assert await sender.send(target_of(webhooks.url("quick")), message) is None
    finally:
        await sender.close()


def test_the_last_lines_are_as_a_terminal_left_them():
    log = b"".join(b"old %d\n" % n for n in range(50)) + b"\x1b[31mred\x1b[0m\r\n\n"
    log += b"10%\r50%\r90%\r\n\xff\x00\x07" + "a\u202eb\n".encode() + b"x" * 5000
    lines = text.last_lines(log)
    assert lines[0] == "old 44"
    assert lines[-4:] == ["red", "90%", "\ufffd  a b", "x" * 199 + "…"]


def refusal(tmp_path, targets, key="notify"):
    (tmp_path / "config").write_text(json.dumps({"users": {"admin": {key: targets}}}))
    with pytest.raises(ConfigError) as refused:
        load_config(tmp_path / "config")
    assert PASSWORD not in str(refused.value)
    return str(refused.value)


@pytest.mark.parametrize(
    ("targets", "advice"),
    [
        (f"https://lab.example/{PASSWORD}", "jsons://HOST/PATH for a webhook"),
        ([f"slack://{PASSWORD}"], "notify[0]: is not a URL that Apprise can send to"),
        ([f"mailto://a:{PASSWORD}@lab.example?to=ann"], "has no valid recipient"),
        ([f"json://a/{PASSWORD} json://b/"], "list several URLs"),
        ([{"url": PASSWORD}], "must be a single value"),
        ([""], "is not a URL"),
        (["json://a/" + PASSWORD * 1000], "longer than 8,192"),
    ],
)
def test_a_bad_target_is_refused_without_being_quoted(tmp_path, caplog, targets, advice):
    assert advice in refusal(tmp_path, targets)
    assert PASSWORD not in caplog.text


def test_a_target_that_has_become_a_key_is_not_quoted(tmp_path):
    assert "has a URL in place of a key" in refusal(tmp_path, None, key=f"json://a/{PASSWORD}")


def test_targets_without_apprise_name_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    assert "pip install '.[notify]'" in refusal(tmp_path, [f"json://new/{PASSWORD}"])
