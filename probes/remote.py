"""Released under this name, for authors of families. It lives in `files.location`."""

from bitwatch.probes.files.location import MLFLOW_SCHEMES, Location, download_from_hub, files_on_hub, local_path

__all__ = ["MLFLOW_SCHEMES", "Location", "download_from_hub", "files_on_hub", "local_path"]
