"""The public declarations of the Android package's Java classes, as javap prints them."""

import re
import shutil
import tempfile
from pathlib import Path

import pytest

import gorgon
from tests.release.support import run


def observe(release):
    if not shutil.which("javac"):
        pytest.skip("this needs a JDK")
    with tempfile.TemporaryDirectory() as folder:
        run("javac", "-d", folder, *Path(gorgon.__file__).parent.rglob("*.java"))
        listing = run("javap", "-protected", "-constants", *Path(folder).rglob("*.class"))
    facts = set()
    for header, members in re.findall(r"^(public .*) \{\n((?:  .*\n)*)", listing, re.MULTILINE):
        declaration, *supertypes = re.split(r" extends | implements |,", header)
        name = declaration.split()[-1]
        facts.add(declaration)
        facts |= {f"{name} is a {supertype.strip()}" for supertype in supertypes}
        # Whether a method locks is no concern of its callers.
        facts |= {f"{name}: {member.strip().replace('synchronized ', '')}" for member in members.splitlines()}
    return facts
