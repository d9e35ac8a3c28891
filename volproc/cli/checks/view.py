"""`volproc view`."""

from __future__ import annotations

import sys

import click


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1)
@click.option("--labels", metavar="PATH", multiple=True, help="Show a volume as labels, whatever its type.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="The port to listen on.  [default: any]"
)
@click.option(
    "--browser/--no-browser", default=True, help="Open a browser, if there is a screen.  [default: on]"
)
def view(paths: tuple[str, ...], labels: tuple[str, ...], port: int, browser: bool) -> None:
    """Show images, labels, tables and meshes in neuroglancer.

    It prints the URL, and serves it on this machine's loopback address until Ctrl-C.
    """
    import volproc as vp
    from volproc.report.viewer import command

    viewer = command.start([*paths, *(vp.open(path, labels=True) for path in labels)], port)
    click.echo(viewer.url)
    click.echo(command.tunnel_advice(viewer.port), err=True)
    if browser and sys.stdout.isatty():
        command.open_browser(viewer.url)
    command.wait_for_interrupt()
