"""`shm-daemon run`"""

from typing import Annotated

import typer

from shm_daemon.cli.common import ConfigFile, read_config, require_posix, start_logging

commands = typer.Typer()


@commands.command()
def run(
    config_file: ConfigFile = None,
    rigs: Annotated[
        list[str] | None,
        typer.Option(
            "--rig",
            help="Run only this rig; may be repeated. If another daemon has the web port, "
            "the next free one is taken.",
        ),
    ] = None,
) -> None:
    """Monitor the rigs of a config until stopped.

    Without --config, it reads ./config.yaml.
    """
    require_posix("run")

    import asyncio

    from shm_daemon.service.daemon import Daemon
    from shm_daemon.web.server import (
        FALLBACK_PORT_COUNT,
        install_reload_signal_handler,
        install_stop_signal_handlers,
        serve_daemon,
    )

    config = read_config(config_file).select_rigs(rigs)
    start_logging()

    async def main() -> None:
        stop = install_stop_signal_handlers()
        fallback_port_count = FALLBACK_PORT_COUNT if rigs else 0
        daemon = Daemon(config, read_config=lambda: read_config(config_file).select_rigs(rigs))
        install_reload_signal_handler(daemon)
        await serve_daemon(daemon, stop, fallback_port_count=fallback_port_count)

    asyncio.run(main())
