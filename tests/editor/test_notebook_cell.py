"""The `%%qvr` cell, in a real kernel."""

from jupyter_client.manager import start_new_kernel

PROGRAM = "program coin\n    sample p <- Beta(1, 1)  # $p {p}\n    observe y <- Bernoulli(p)\n"


def test_a_cell_defines_a_program_and_waits_for_torch_only_when_that_is_used(tmp_path, monkeypatch):
    for name in "IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path))
    manager, client = start_new_kernel(startup_timeout=120)

    def error_of(code):
        reply = client.execute_interactive(code, timeout=150, stop_on_error=False)["content"]
        return None if reply["status"] == "ok" else "\n".join(reply["traceback"]) or reply["evalue"]

    try:
        assert not error_of("%load_ext quivers")
        assert error_of("%%qvr\nprogram p\n    y ~ 1").startswith(
            "ParseError: A line cannot start with `y`.\n --> <source>:3:5"
        )
        wrong = error_of("%%qvr wrong\n" + PROGRAM.replace("Beta", "Betta"))
        assert wrong.startswith("CheckError") and "<source>:3:17" in wrong and "Did you mean `Beta`?" in wrong
        assert not error_of("%%qvr\n" + PROGRAM)
        assert not error_of("coin")
        assert not error_of("import sys; assert 'torch' not in sys.modules")

        assert not error_of(
            "import pickle; from quivers.dsl.loader import Program, as_morphism\n"
            "assert isinstance(coin, Program) and as_morphism(coin) is coin['coin'] and '$p {p}' in coin.source\n"
            "assert list(pickle.loads(pickle.dumps(coin))) == list(coin) == ['coin']\n"
            "assert abs(coin.morphism.log_joint(None, {'p': 0.25, 'y': 1}).exp() - 0.25) < 1e-12"
        )
        assert not error_of("halve = lambda x: x / 2")
        calling = PROGRAM.replace("(p)", "(halve(p))")
        assert "no function `halve`" in error_of("%%qvr half\n" + calling)
        assert not error_of("%%qvr half --function halve\n" + calling)
        assert not error_of("assert abs(half.morphism.log_joint(None, {'p': 0.5, 'y': 1}).exp() - 0.25) < 1e-12")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
