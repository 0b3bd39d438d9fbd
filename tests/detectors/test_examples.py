from examples.detectors.refund_total import RefundTotal
from examples.detectors.slow_tool import SlowTool
from examples.detectors.unchecked_edit import UncheckedEdit
from spanwatch.testing import Simulation, Trace, check_detector, detect


def refunds(*amounts, failed=False):
    trace = Trace()
    for amount in amounts:
        trace.turn("refund", {"amount": amount}, "done", failed=failed)
    return trace.answer().end()


def coding(*tools):
    trace = Trace()
    for tool in tools:
        trace.turn(tool, {}, "done")
    return trace.answer().end()


def test_slow_tool():
    def call(seconds, tool="search"):
        return Trace().tool(tool, seconds=seconds).end()

    simulation = Simulation(SlowTool)
    assert simulation.play(*(call(1 + number % 10 / 10) for number in range(150)), call(4), call(60, "build")) == []
    assert [finding.summary for finding in simulation.play(call(9))] == ["search took 9.0 s, and its P99 is 1.9 s."]
    check_detector(SlowTool)


def test_refund_total():
    assert detect(RefundTotal, refunds(200, 300), refunds(900, failed=True)) == []
    assert [finding.action for finding in detect(RefundTotal, refunds(200, "300.01"))] == ["notify"]
    assert [finding.action for finding in detect(RefundTotal, refunds(900), max_action="kill")] == ["kill"]
    check_detector(RefundTotal, refunds(200, 300, 400))


def test_unchecked_edit():
    assert detect(UncheckedEdit, coding("edit_file", "run_tests"), coding("read_file")) == []
    assert len(detect(UncheckedEdit, coding("run_tests", "edit_file"))) == 1
    check_detector(UncheckedEdit, coding("run_tests", "edit_file"))
