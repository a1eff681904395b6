"""What users can store from release 0.2.0 on. Here too, a definition never changes."""

from tests import release

FOLDERS = [folder for folder in release.FOLDERS if folder.name != "v0.1.0"]
