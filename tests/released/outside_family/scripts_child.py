"""The child of `scripts_family`, as the first release's child loop wants it. Never edit it to make a test pass."""

import runpy


class Unsupported(Exception):
    pass


class Server:
    def hello(self):
        return {"version": "1.0"}

    def load(self, script, function, values):
        defined = runpy.run_path(script)
        if function not in defined:
            raise Unsupported(f"it defines no {function}")
        self.call = lambda: defined[function](values)
        return {}

    def run(self):
        return {"values": self.call()}
