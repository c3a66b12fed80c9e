import numpy as np
import pytest

from sim import accuracy, published
from tilescope.sim import get_machine
from tilescope.sim.calibration import percentage_error


@pytest.mark.parametrize(("size", "time", "shares"), published.GEMMS)
def test_ascends_published_gemms_and_their_pipes(size, time, shares):
    simulation = published.gemm(size)
    assert simulation.predicted_us == pytest.approx(time, rel=0.1)
    busy = [100 * simulation.breakdown.pipe_busy[pipe] for pipe in published.GEMM_PIPES]
    assert busy == pytest.approx(shares, abs=10)


def test_published_changes_come_out_in_the_right_order():
    for before, after, measured_before, measured_after in published.predicted_pairs():
        assert (after / before - 1) * np.sign(measured_after - measured_before) > 0.03
    assert (np.diff(published.predicted_ablation()) > 0).all()


def test_the_error_on_held_out_shapes(reference_data):
    errors = accuracy.untiled_errors(reference_data)
    assert len(errors) == 11
    assert np.mean(list(errors.values())) <= 10
    assert errors["h100_matmul"] <= 6


def test_the_choice_of_tile_on_held_out_shapes(reference_data):
    shapes, first, of_three = np.array(list(accuracy.tile_choices(reference_data).values())).T
    assert np.average(first, weights=shapes) >= 97
    assert of_three.min() >= 99


def test_the_machine_files_state_the_error_that_the_model_has(reference_data):
    for name, timings, predicted in accuracy.held_out(reference_data, "*"):
        machine = get_machine(name.split("_")[0])
        families = timings.predict(machine).family
        for family in set(families):
            error = percentage_error(predicted[families == family], timings.measured_us[families == family])
            assert machine.accuracy[family].error == pytest.approx(error, abs=0.3), (name, family)
