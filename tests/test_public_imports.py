"""A program that follows the manual of 0.1.0 keeps working."""

import pkgutil

import pytest

SHOWN = {
    "spanwatch.agent": "Budget KafkaSpanExporter Run RunKilled connect current_run",
    "spanwatch.alerts.destinations": "Destination Message SecretUrl Transport",
    "spanwatch.detectors": "Detector Finding Fleet FleetDetector Run Step Summary state",
    "spanwatch.spans.extractors": "SpanView",
    "spanwatch.spans.mapping": "Mapping",
    "spanwatch.testing": "Simulation Trace check_detector detect",
}


@pytest.mark.parametrize("path", [f"{module}:{name}" for module, names in SHOWN.items() for name in names.split()])
def test_an_import_that_the_first_manual_showed_still_works(path):
    assert pkgutil.resolve_name(path)
