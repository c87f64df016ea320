"""Where HDFS is, and who we are there, by the cluster's own configuration files."""

import getpass
import os
import re
import shutil
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

from matrixops.errors import Refusal

DEFAULT_PORT = 8020
ADDRESSES = ("fs.defaultFS", "dfs.ha.namenodes.", "dfs.namenode.rpc-address.")
UMASK = "fs.permissions.umask-mode"

inherited: dict[str, str] = {}  # on a worker, the driver's for_workers()


def user() -> str:
    return os.environ.get("HADOOP_USER_NAME") or getpass.getuser()


def folder() -> str | None:
    """The folder that holds core-site.xml."""
    if given := os.environ.get("HADOOP_CONF_DIR"):
        return given
    command = shutil.which("hadoop")
    homes = [os.environ.get("HADOOP_HOME"), command and Path(command).resolve().parent.parent]
    usual = [*(f"{home}/etc/hadoop" for home in homes if home), "/etc/hadoop/conf"]
    return next(filter(os.path.isdir, usual), None)


def properties() -> dict[str, str]:
    return _read(folder()) | inherited


def addresses() -> dict[str, str]:
    """The address settings. Hadoop allows white space in a list, but hdfs-native does not, so it goes."""
    found = properties().items()
    return {name: "".join(value.split()) for name, value in found if name.startswith(ADDRESSES)}


def for_workers() -> dict[str, str]:
    """With these, a URL means the same on every node, and files get the same permissions."""
    return addresses() | {UMASK: f"{umask():03o}"}


def umask() -> int:
    """HDFS leaves it to each client to apply this. The symbolic form lists the rights that are kept."""
    text = properties().get(UMASK) or "022"
    if re.fullmatch(r"\+?0?[0-7]{3}", text):
        return int(text, 8)
    if not re.fullmatch(r"([ugoa]*[-+=][rwx]*[,\s]*)+", text):
        raise Refusal(f"{UMASK} is {text!r} in {folder()}. Write it as 027 or as u=rwx,g=rx,o=.")
    kept = dict.fromkeys("ugo", "")
    for who, sign, rights in re.findall(r"([ugoa]*)([-+=])([rwx]*)", text):
        kept |= dict.fromkeys((who or "a").replace("a", "ugo"), "" if sign == "-" else rights)
    return int("".join("0" if right in kept[who] else "1" for who in "ugo" for right in "rwx"), 2)


@cache
def _read(folder: str | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for path in (f"{folder}/core-site.xml", f"{folder}/hdfs-site.xml"):
        if not folder or not os.path.exists(path):
            continue
        try:
            entries = ElementTree.parse(path).iter("property")
        except ElementTree.ParseError as error:
            raise Refusal(f"{path} is not valid XML: {error}.") from None
        found |= {
            entry.findtext("name", "").strip(): entry.findtext("value", "").strip() for entry in entries
        }
    if "fs.default.name" in found:
        found.setdefault("fs.defaultFS", found["fs.default.name"])
    return {
        name: re.sub(r"\$\{(.+?)}", lambda named: found.get(named[1], named[0]), value)
        for name, value in found.items()
    }


def service(url: str) -> str:
    """The name service or the NameNode of a URL."""
    if named := url.split("/")[2]:
        return named
    default = properties().get("fs.defaultFS", "")
    if not re.match("hdfs://[^/]", default):
        raise Refusal(
            f"{url} names no NameNode, and fs.defaultFS is {default or 'not set'}. "
            "Set HADOOP_CONF_DIR, or write hdfs://HOST:PORT/path."
        )
    return service(default)


def namenodes(service: str) -> list[tuple[str, int]]:
    known = addresses()
    members = filter(None, known.get(f"dfs.ha.namenodes.{service}", "").split(","))
    names = [f"dfs.namenode.rpc-address.{service}.{member}" for member in members]
    if missing := [name for name in names if name not in known]:
        raise Refusal(f"The name service {service} has no {missing[0]} in {folder()}/hdfs-site.xml.")
    return [_host_and_port(known[name]) for name in names] or [_host_and_port(service)]


def _host_and_port(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"([\w.-]+)(?::(\d{1,5}))?", address)
    if not match or int(match[2] or 0) >= 2**16:
        raise Refusal(f"{address} is not the address of a NameNode. Write hdfs://HOST:PORT/path.")
    return match[1], int(match[2] or DEFAULT_PORT)


def plain(url: str) -> str:
    """The path within the file system. To snakebite and to Hadoop, a name with * in it is a pattern."""
    path = "/" + "".join(url.split("/", 3)[3:])
    if found := re.search(r"[*?\[\]{}\\:]", path):
        raise Refusal(f"{url} has {found[0]!r} in it. An HDFS path must have none of * ? [ ] {{ }} \\ :")
    return path
