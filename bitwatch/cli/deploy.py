from pathlib import Path

from bitwatch.cli.options import Json, Now
from bitwatch.cli.terminal import print_json, printable, working


def deploy(suite: Path, now: Now = False, as_json: Json = False) -> None:
    """Upload a suite and its local files to a fleet, and schedule it. Repeat it after any change."""
    from bitwatch import deploy_suite

    with working():
        deployed = deploy_suite(suite, now=now)
    if as_json:
        print_json(deployed.model_dump(mode="json"))
        return
    when = (
        f'on "{deployed.schedule}" ({deployed.timezone})'
        if deployed.schedule
        else "only with --now, having no schedule"
    )
    lines = [f"Deployed {deployed.suite} as {deployed.deployment}. It runs {when}."]
    lines += [
        f"  pool {pool}: {count or 'no'} worker{'s' * (count > 1)} online" for pool, count in deployed.workers.items()
    ]
    print(printable("\n".join(lines)))
