"""A recording that names files of host code."""

from build_farm.model.encoding import digest_of, hex_of
from build_farm.model.recording import HOST_FOLDER, Line

FILES = {"graphs/a/key": "first", "graphs/b/key": "second", "empty": ""}
FILES_ENTRY = "- {name: graphs, recording: run.jsonl}\n"


def record_files(project, files):
    lines = []
    for name, text in files.items():
        project.write(content := f"{HOST_FOLDER}/{hex_of(digest_of(text.encode()))}", text)
        lines.append(f"{Line(2, 'cache', 'gfx942', host_file=name, content=content)}\n")
    project.write("run.jsonl", "".join(lines))
