"""Reads pages without a browser."""

import html
import re


def text_of(answer):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", answer.text)).split())


def names(client, **query):
    return re.findall(
        r'<td><a class="strong" href="/vms/[^>]+>([^<]+)', client.get("/", params=query).text
    )


def ref_of(vm):
    return f"{vm.project}/{vm.zone}/{vm.instance_id}"
