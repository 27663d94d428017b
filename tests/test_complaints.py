"""Each public complaint in ../shared/cases/complaints.md, and the tests that answer it."""

import importlib
import re

import pytest
from helpers import SHARED, built, needs_shared

ANSWERS = {
    1: "predict.stored_predictors_keep_their_answers bad_files.files_that_are_not_predictors",
    2: "evaluate.another_setup_is_named_and_is_not_drift explain.the_cases",
    3: "build.the_fit_recovers_a_known_law_from_sums_alone complaints.branches_are_predicted_by_a_built_predictor",
    4: "build.validation_networks_are_not_trained_on evaluate.models_are_measured_or_read_from_a_measurement_file",
    5: "adb.a_build_with_a_stock_program runtimes.real_output_replayed",
    6: "measure.generated_inputs_are_seeded_and_valid interface.a_typographic_dash_is_not_ignored",
    7: "tflite_reader.free_sizes_are_asked_for_and_then_followed onnx_reader.a_free_length_is_never_taken_for_a_batch",
    8: "import.a_delegates_own_table_is_not_counted_twice real_models.models_that_do_not_load_say_why",
    9: "explain.several_differences_are_only_suspected fit.setups_are_never_pooled",
    10: "import.the_cases runtimes.execute_network",
    11: "import.arm_nn_falling_back_and_failing",
    12: "runtimes.execute_network real_models.awkward_inputs_and_outputs_are_measured_and_profiled",
    13: "tflite_reader.denormal_weights_are_warned_of explain.the_same_structure_with_denormal_weights",
    14: "measure.one_spike_in_a_hundred_shows measure.the_budget_gate",
    15: "measure.pacing_is_recorded_and_not_timed",
    16: "convert.a_real_model_reports_size_error_and_latency predict.batch_width_groups_and_dtype_all_count",
    17: "freeze.real_tables_in_a_new_process_with_the_source_gone",
    18: "freeze.a_table_works_from_the_frozen_file_alone",
    19: "graphdef.obfuscation_leaves_no_name_and_changes_no_output graphdef.every_real_model_freezes_and_obfuscates",
    20: "graphdef.real_graphs_with_loops_quantize",
    21: "onnx_reader.external_data onnx_reader.weights_that_are_inputs_still_count "
    "convert.external_data_is_carried_along",
}


@needs_shared
def test_every_complaint_is_listed():
    headings = re.findall(r"(?m)^### (\d+)\.", (SHARED.parent / "cases/complaints.md").read_text())
    assert list(map(int, headings)) == list(ANSWERS)


@pytest.mark.parametrize("number", ANSWERS)
def test_its_tests_exist(number):
    for module, name in (each.split(".") for each in ANSWERS[number].split()):
        assert callable(getattr(importlib.import_module(f"test_{module}"), f"test_{name}"))


@pytest.mark.parametrize("model_format", ["tflite", "onnx"])
def test_branches_are_predicted_by_a_built_predictor(predictors, model_format):
    def build(net):
        x = net.input(net.image(16, (28, 28)))
        net.concat([net.conv(x, 24), net.conv(x, 40, 3)], net.channel_axis)

    found = predictors[model_format].predict(built(model_format, build))
    assert not found.unsupported
    assert [kernel.latency_ms > 0 for kernel in found.kernels if kernel.op.lower().startswith("concat")] == [True]
