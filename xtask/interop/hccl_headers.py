"""A C++ compiler compares the declarations of hccl-sys with Huawei's headers.

The headers come with the torch-npu wheel. Their licence is not ours, so they stay in `target`.
"""

import hashlib
import json
import re
import subprocess
import sys
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FOLDER = Path("target/cann")
WHEEL = FOLDER / "torch_npu-2.14.0-cp311-cp311-manylinux_2_28_x86_64.whl"
SHA256 = "7736f7d82cf9f16c7dfc4537f7e7c638153da760273a193455e70857f912189e"
INCLUDE = FOLDER / "torch_npu/include"
HEADER = "third_party/hccl/inc/hccl/hccl.h"

Abi = dict[str, Any]


def fetch_headers() -> None:
    if not WHEEL.exists():
        platform = ["--python-version", "3.11", "--platform", "manylinux_2_28_x86_64"]
        download = ["pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", *platform]
        wanted = ["--dest", str(FOLDER), "torch-npu==2.14.0"]
        subprocess.run([sys.executable, "-m", *download, *wanted], check=True)
    if hashlib.sha256(WHEEL.read_bytes()).hexdigest() != SHA256:
        sys.exit(f"{WHEEL} is not the expected wheel")
    with zipfile.ZipFile(WHEEL) as wheel:
        headers = [name for name in wheel.namelist() if re.search("third_party/(hccl|acl)/", name)]
        wheel.extractall(FOLDER, headers)


def claims(abi: Abi) -> Iterator[tuple[str, str]]:
    """The kind of each claim, and a C++ expression that is true if it holds."""
    for name, enum in abi["enums"].items():
        yield "sizes", f"sizeof({name}) == {enum['size']}"
        for variant, value in enum["values"].items():
            yield "constants", f"{name}::{variant} == {value}"
    for name, constant in abi["constants"].items():
        same_type = f"same<std::decay_t<decltype({name})>, {constant['type']}>"
        yield "constants", f"{name} == {constant['value']} && {same_type}"
    for name, target in abi["typedefs"].items():
        yield "aliases", f"same<{name}, {target}>"
    for name, record in abi["structs"].items():
        yield "sizes", f"sizeof({name}) == {record['size']} && alignof({name}) == {record['align']}"
        for field in record["fields"]:
            member = f"{name}::{field['name']}"
            place = f"offsetof({name}, {field['name']}) == {field['offset']}"
            shape = f"sizeof({member}) == {field['size']}"
            yield "offsets", f"{place} && {shape} && same<decltype({member}), {field['type']}>"
    for name, function in abi["functions"].items():
        signature = f"{function['returns']}({', '.join(function['params'])})"
        yield "signatures", f"same<decltype({name}), {signature}>"
    for field, value in abi["config"]["defaults"].items():
        yield "defaults", f"config.{field} == {value}"
    prefix = "".join(f"\\x{byte:02x}" for byte in bytes.fromhex(abi["config"]["prefix_hex"]))
    yield "defaults", f'memcmp(config.reserved, "{prefix}", sizeof config.reserved) == 0'


def false_claims(expressions: list[str]) -> list[str]:
    checks = (f'  if (!({claim})) puts("{index}");' for index, claim in enumerate(expressions))
    lines = [
        *(f"#include <{name}>" for name in ["cstddef", "cstdio", "cstring", "type_traits"]),
        f'#include "{HEADER}"',
        "template <class A, class B> constexpr bool same = std::is_same_v<A, B>;",
        "int main() {",
        "  HcclCommConfig config{};",
        "  HcclCommConfigInit(&config);",
        *checks,
        "}",
    ]
    source, program = FOLDER / "probe.cpp", FOLDER / "probe"
    source.write_text("\n".join(lines))
    folders = [f"-I{INCLUDE}", f"-I{INCLUDE}/third_party/acl/inc"]
    subprocess.run(["c++", "-std=c++17", "-w", *folders, source, "-o", program], check=True)
    printed = subprocess.check_output([program], text=True)
    return [expressions[int(index)] for index in printed.split()]


def main() -> None:
    fetch_headers()
    describe = ["cargo", "run", "--quiet", "--package", "hccl-sys", "--example", "describe_abi"]
    abi: Abi = json.loads(subprocess.check_output(describe))
    made = list(claims(abi))
    # Two claims that are wrong on purpose show that the probe can fail.
    controls = ["sizeof(HcclRootInfo) == 4096", "same<decltype(aclrtFree), aclError(char*)>"]
    wrong = false_claims([claim for _, claim in made] + controls)
    if wrong != controls:
        sys.exit("\n".join(["the headers deny these, and should deny only two controls:", *wrong]))
    declared = re.findall(r"^extern [^(\n]*?(Hccl\w+)\(", (INCLUDE / HEADER).read_text(), re.M)
    if not declared or (missing := set(declared) - set(abi["functions"])):
        sys.exit(f"hccl.h declares functions that we lack: {missing if declared else 'none read'}")
    counts = Counter(kind for kind, _ in made)
    summary = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    print(f"{summary} equal those of CANN 9.1")


if __name__ == "__main__":
    main()
