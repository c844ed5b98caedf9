"""The `init` command, which writes a first config. It imports its libraries only when it runs."""

import re
import socket
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dispatcher.cli.output import fail, printable, say
from dispatcher.cli.selection import pairs

if TYPE_CHECKING:
    from dispatcher.admin.first_config import Answers


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


def init(
    here: Annotated[bool, typer.Option("--here", help="Run jobs on this machine.")] = False,
    host: Annotated[
        list[str] | None, _option("USER@HOST[:PORT]", "Run jobs on this lab host. Repeatable.")
    ] = None,
    ec2: Annotated[str | None, _option("REGION", "Run jobs on EC2.")] = None,
    hostname: Annotated[
        str | None, _option("NAME", "Others connect at this name, with a new TLS certificate.")
    ] = None,
    listen: Annotated[
        str | None, _option("IP:PORT", "Where the daemon listens. [default: port 9006]")
    ] = None,
    known_hosts: Annotated[
        Path | None, _option("FILE", "The lab hosts' keys. [default: OpenSSH's files]")
    ] = None,
    max_hourly_cost: Annotated[
        str | None, _option("N", "The most dollars an hour on EC2. [default: 25]")
    ] = None,
    include: Annotated[
        list[str] | None, _option("PATTERN", "Only such EC2 types, as in 'g5.*'. Repeatable.")
    ] = None,
    ec2_option: Annotated[
        list[str] | None,
        _option("K=V", "An EC2 option, such as profile=lab or subnets=A,B. Repeatable."),
    ] = None,
    cluster: Annotated[
        str | None,
        _option("NAME", "The name that tags the instances. [default: this machine's name]"),
    ] = None,
    config: Annotated[
        Path | None,
        _option("FILE", "The file to write. [default: in /etc/dispatcher or ~/.config/dispatcher]"),
    ] = None,
) -> None:
    """Write a config that works, from a few questions or from flags. Nothing is overwritten."""
    from dispatcher.admin import first_config, lab_hosts
    from dispatcher.admin.files import AdminError, default_config
    from dispatcher.model.rules import DEFAULT_COST_CAP

    path = (config or default_config()).absolute()
    try:
        first_config.check_is_new(path)
        answers = first_config.Answers(
            here=here,
            hosts=[lab_hosts.LabHost.parse(each) for each in host or ()],
            ec2_region=ec2,
            ec2_options=_ec2_options(ec2_option or []),
            include=include or (),
            cluster=cluster or _own_name(),
            max_hourly_cost=max_hourly_cost or f"{DEFAULT_COST_CAP:g}",
            hostname=hostname,
            listen=listen,
        )
        if not (here or host or ec2):
            answers = _ask(answers)
        if not answers.ec2_region and (max_hourly_cost or include or ec2_option or cluster):
            fail("--max-hourly-cost, --include, --ec2-option and --cluster need --ec2 REGION")
        files = [known_hosts] if known_hosts else lab_hosts.usual_known_hosts()
        confirm = _confirm_host_key if sys.stdin.isatty() else None
        hosts = [lab_hosts.with_host_key(each, files, confirm) for each in answers.hosts]
        answers = replace(answers, hosts=hosts)
        written = first_config.write_config(path, answers)
    except AdminError as error:
        fail(error)
    print(f"Wrote {printable(path)}.")
    if answers.ec2_region and (cap := written.rules.max_hourly_cost) is not None:
        print(f"It can spend at most ${cap:g} an hour.")
    for number, (step, commands) in enumerate(first_config.next_steps(path, answers, written), 1):
        print(f"\n{number}. {step}:", *(f"     {printable(c)}" for c in commands), sep="\n")
    _warn_of_login()


def _ec2_options(given: list[str]) -> dict[str, Any]:
    options = pairs("--ec2-option", given)
    return {key: value.split(",") if "," in value else value for key, value in options.items()}


def _own_name() -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", socket.gethostname().partition(".")[0]).strip("-") or "lab"


def _ask(given: "Answers") -> "Answers":
    """Ask where jobs run, and for what else the flags have not said."""
    from dispatcher.admin.lab_hosts import LabHost

    if not sys.stdin.isatty():
        fail("there is no terminal to ask on; give --here, --host USER@HOST or --ec2 REGION")
    here = typer.confirm("Run jobs on this machine?", default=True)
    listed = _optional("Lab hosts to run jobs on, as USER@HOST with spaces between")
    hosts = [LabHost.parse(each) for each in listed.replace(",", " ").split()]
    region = _optional("EC2 region to rent workers in, such as us-east-1")
    if not (here or hosts or region):
        fail("jobs need somewhere to run; choose this machine, lab hosts or EC2")
    cap, cluster, hostname = given.max_hourly_cost, given.cluster, given.hostname
    if region:
        cap = typer.prompt("The most dollars an hour to spend there", default=cap)
        cluster = typer.prompt("The cluster's name, which tags its instances", default=cluster)
    if not hostname and typer.confirm("Will people connect from other machines?", default=False):
        hostname = typer.prompt("At which host name", default=socket.gethostname()).strip()
    print()
    workers = replace(given, here=here, hosts=hosts, ec2_region=region)
    return replace(workers, max_hourly_cost=cap, cluster=cluster, hostname=hostname)


def _optional(question: str) -> str:
    return str(typer.prompt(f"{question} (Enter for none)", "", show_default=False)).strip()


def _confirm_host_key(address: str, fingerprint: str) -> bool:
    print(f"{address} shows the SSH key {fingerprint}.")
    return typer.confirm("Does `ssh-keygen -lf` on that host's key agree?", default=False)


def _warn_of_login() -> None:
    from dispatcher.client.saved_login import login_file

    if login_file().exists():
        say("commands go to the daemon that you are logged in to, until `dispatcher logout`")
