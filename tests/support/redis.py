"""A throwaway Redis server, for the tests, the drill and the benchmark."""

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.postgres import Daemon
from tests.support.programs import program


class RedisServer(Daemon):
    """`config` is that of redis.conf, with `_` for `-`.

    Only with `appendfsync="always"` is every answered write sure to survive `kill`.
    """

    def __init__(self, **config):
        self.config = {"appendonly": "yes", "appendfsync": "everysec", "save": ""} | config

    @property
    def url(self):
        password = self.config.get("requirepass")
        return f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}/0"

    def client(self):
        """A plain blocking client. Close it after use."""
        return redis.Redis.from_url(self.url, retry=Retry(NoBackoff(), 0))

    def command(self):
        command = [program("redis-server")]
        for name, value in ({"bind": "127.0.0.1", "port": self.port} | self.config).items():
            command += [f"--{name.replace('_', '-')}", str(value)]
        return command

    def ready(self):
        try:
            with self.client() as client:
                info = client.info()
        except redis.ConnectionError:
            return False
        return info["process_id"] == self.pid and not info["loading"]

    def stop(self, immediate=False):
        if immediate:
            self.kill()
        else:
            super().stop()
