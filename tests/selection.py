"""The cases that CI leaves to `make test-all`.

Backends share each rule's source, so a path that compiles each case anew runs only the rules that
between them use every array operation. NumPy and torch's kernel run all rules. Of the other slow
tests, CI keeps the quicker frameworks or some of the cases, and a file of each saved format.
"""

import os
import re

COVERING = ["adamw", "sgd", "yogi", "prodigy", "soap", "adafactor", "muon", "sm3"]
"""test_selection.py checks that these reach every operation."""

ALL = ""
KERAS = "^keras"
XLA = "^(keras|jax)"
FURTHER_PATHS = "^(keras|jax|without_llvmlite|as_on_a_device)"


def but(*words, on=""):
    """The cases `on` those paths whose ids have none of these words."""
    return rf"^(?={on})(?!.*\b({'|'.join(words)})\b)"


LEFT_OUT = {
    "approximators/test_ending.py": {"only_the_members_that_ran": KERAS},
    "approximators/test_frameworks.py": {
        "an_ensemble_equals_members": KERAS,
        "dropout_masks": "keras|nnx",
        "reinitialize_equals": KERAS,
    },
    "approximators/test_members.py": {
        "a_list_of_members": KERAS,
        "a_member_is_copied": KERAS,
        "fit_counts_the_epochs": KERAS,
    },
    "approximators/test_networks.py": {"a_keras_gru": ALL, "keras_on_its_other": "jax"},
    "approximators/test_solvers.py": {"each_framework_fits": "linen-lbfgs"},
    "backends/jax/test_traced.py": {"every_setting_of_every_rule": but("adamw", "sgd", "muon")},
    "backends/keras/test_optimizer.py": {
        "a_copy_of_the_common_api": ALL,
        "follows_the_reference": but("nadam-64", "muon-32"),
        "a_saved_model_continues": "plain",
    },
    "backends/keras/test_resuming.py": {
        "only_one_side_may": "checkpoint",
        "a_weights_file_is_saved_again": "False",
    },
    "backends/keras/test_tensorflow.py": {"a_gradient_tape_loop": "eager"},
    "backends/torch/test_optim_db.py": {"a_run_moves_between": "^False"},
    "backends/torch/test_shared_state.py": {"processes_go_on": "as_on_a_device-spawn"},
    "checkpoint/test_state.py": {"all_state_passes": "2"},
    "comparing/test_fixes.py": {
        "a_momentum_that_does_not_cycle": ALL,
        "a_torch_scheduler_for_optax": but("stairs", "restarts", "cosine"),
    },
    "comparing/test_search.py": {
        "an_unknown_schedule_in_plain_python": ALL,
        "a_limit_that_only_large": ALL,
        "it_finds_the_keys": "always clipped|by value|numbers",
    },
    "comparing/test_table.py": {"each_pair": but("Adam", "SGD")},
    "comparing/test_whole_run.py": {
        "skipping_finds_the_very_step": "subclass",
        "a_side_that_cannot_be_read_makes_each": ALL,
    },
    "conformance/test_chain.py": {
        "a_non_finite_gradient_changes": "keras.*inf",
        "one_weight": KERAS,
    },
    "conformance/test_compact.py": {
        "each_rule_stays": "^cells|"
        + but("adamw", "prodigy", "muon", "adopt", on=FURTHER_PATHS)
        + f"|{FURTHER_PATHS}.*bfloat16|^torch.*bfloat16|{but('muon', on=KERAS)}",
        "a_run_resumes": "^(keras|without|cells)|-bfloat16]",
        "the_portable_file_moves": "^(keras|without|as_on|cells)",
        "a_reset_gives": but("adopt", on=FURTHER_PATHS),
        "a_second_moment": "^(keras|without|as_on|cells)",
        "lookahead_restarts": f"{KERAS}|bfloat16",
        "a_group_has": KERAS,
        "a_skip_leaves": "keras-bfloat16",
        "members_are": "keras-bfloat16",
    },
    "conformance/test_counts.py": {"every_backend_gives_a_late": but("radam", "equal", on=KERAS)},
    "conformance/test_halves.py": {
        "a_weight_is_the_float32": "(keras|jax)-float16",
        "rules_that_read": but("schedule_free_adamw", on=XLA),
    },
    "conformance/test_interrupts.py": {"a_step_happens_wholly": "^(without|as_on|cells)"},
    "conformance/test_life.py": {"a_copy_goes_on_alone": KERAS},
    "conformance/test_replaced.py": {
        "edited_weights_go_on": but("clamp", on=KERAS),
        "they_are_not_pulled_back": but("lookahead", "ftrl", on=KERAS),
    },
    "conformance/test_reset.py": {"a_copied_member": KERAS},
    "conformance/test_sequences.py": {"no_backend_parts": "keras|without_llvmlite|cells"},
    "conformance/test_settings.py": {
        "a_bad_value_is_refused": but("numpy"),
        "a_population_is_its_members": but("adamw", on=KERAS)
        + f"|{but(*COVERING, on=FURTHER_PATHS)}",
        "each_written_setting_acts": "lion|rprop|sign_sgd",
        "settings_written_in_mid_run": but(*COVERING, on=FURTHER_PATHS),
    },
    "conformance/test_stacks.py": {"every_rule_and_stage": but("adafactor", on=KERAS)},
    "stages/test_cautious_decay.py": {"a_comparison_finds_it": ALL},
    "conformance/test_whole_model.py": {
        "a_run_with_gaps": "keras-two",
        "each_member_has_its_own": KERAS,
    },
    "dialects/test_keras.py": {"schedule_free_follows_keras": ALL},
    "dialects/test_recorded.py": {
        "the_trajectory_is_reproduced": but("stack", on=XLA),
        "the_recording_script": "keras|optax",
    },
    "gpu/test_capture.py": {"the_whole_chain": but("adamw", on="kernels")},
    "gpu/test_compile.py": {
        "each_rule": but(*COVERING) + "|(sgd|prodigy)-gfx",
        "each_stage_and_dtype": but("adamw", "sm_90"),
        "the_further_stages": but("sm_90"),
        "the_passes_along_axes": but("sm_90", "adafactor"),
    },
    "gpu/test_kernels.py": {"each_rule_is": rf"^(?!spec|({'|'.join(COVERING)}|lamb)\d?$)"},
    "gpu/test_shards.py": {"each_rank_ends": "multi-tensor"},
    "legacy/test_keras2_backend.py": {
        "every_rule_matches_the_reference": but(*COVERING),
        "a_checkpoint_resumes_with_the_variables": "float16-False|float32-True",
    },
    "legacy/test_recording.py": {"the_recording_script": "tfa"},
    "params/test_three_frameworks.py": {"the_updates_are_the_same": ALL},
    "parity/test_check.py": {
        "every_rule_and_preset": but(*COVERING, "gpt2", "lbfgs"),
        "rules_that_depend_on_layout": but("muon"),
    },
    "parity/test_layers.py": {
        "a_port_that_maps_over": ALL,
        "a_transformer_with_dict_inputs": "linen",
        "a_true_port_an_activation": "^keras|nnx",
        "padding_a_flattens_order": "linen|tf_keras",
    },
    "parity/test_pairing.py": {"actor_and_critic": "-2"},
    "parity/test_parity.py": {
        "every_rule(": but(*COVERING, on=XLA),
        "every_rule_on_the_other": but(*COVERING, "lamb", "lazyadam", "novograd"),
        "members_train_as_if_apart": but("soap", on=KERAS),
        "random_specs": XLA,
        "state_saved_at_any_step": but("keras-soap", "jax-schedule_free_adamw", on=XLA),
    },
    "parity/test_recordings.py": {"a_forgotten_lookahead": "on_jax"},
    "schedules/test_schedules.py": {"each_backend_gives_the_same": "^(keras-64|jax-64)"},
    "solvers/test_backends.py": {
        "a_run_is_the_references": but("lbfgs", "sam", "natural_gradient", on=XLA)
    },
    "test_earlier_roles.py": {
        "an_optimizer_that_has_stepped": KERAS,
        "a_new_run_ends_elsewhere": "keras2|keras3-checkpoint",
        "a_run_ends_where_the_release": "nnx-orbax|built-checkpoint",
    },
    "test_examples.py": {"td3_learns": ALL, "the_reports_on_a_ppo": ALL, "trpo_learns": XLA},
    "test_packaging.py": {"one_extra_works": KERAS},
    "test_release.py": {
        "a_portable_file_goes_on": but("release-2/portable.safetensors", on=KERAS),
        "a_saved_run_ends_where": "transformer-keras|1/(nnx-orbax|keras2.keras|keras3-loss)",
        "the_programs_in_its": "release-1",
    },
    "transformer/test_ending.py": {
        "the_last_window_is_applied": KERAS,
        "a_run_that_only_skips": KERAS,
    },
    "transformer/test_learning.py": {"cartpole_lasts": XLA, "the_example_follows": ALL},
    "transformer/test_network.py": {
        "predictions_and_loss_match": "keras-discrete",
        "backends_agree_over": "keras-discrete",
    },
    "transformer/test_observations.py": {"convolutions_are_those": KERAS},
    "transformer/test_resume.py": {
        "a_copy_goes_on_alone": KERAS,
        "an_interrupted_run_ends": KERAS,
        "keras_trains_on_its": ALL,
    },
    "transformer/test_rollout.py": {"averaged_weights_act": KERAS},
    "transformer/test_save_policy.py": {"it_runs_without": KERAS},
}
"""For each file, the start of a test's name, and a pattern for the ids of the cases left out."""

TOO_SLOW_TO_INTERPRET = {
    "conformance/test_compact.py": {
        **dict.fromkeys(("each_rule", "the_backends", "the_state", "the_portable"), ALL),
        **dict.fromkeys(("a_second", "a_skip", "a_reset", "a_run", "a_group"), ALL),
        "members_are": "bfloat16",
    },
    "conformance/test_counts.py": {"schedule_free_on_a_weight": ALL},
    "conformance/test_halves.py": {"a_weight_is_the_float32": ALL, "rules_that_read": but("muon")},
    "conformance/test_interrupts.py": {"a_step_happens_wholly": ALL, "no_update_is_lost": ALL},
    "conformance/test_life.py": {"a_copy_goes_on_alone": ALL},
    "conformance/test_replaced.py": {
        "a_table_of_which_only": ALL,
        "edited_weights_go_on": but("clamp"),
        "old_remainders": "-float16",
    },
    "conformance/test_sequences.py": {"no_backend_parts": ALL},
    "gpu/test_kernels.py": {
        "an_ensemble_that_accumulates": "kernels-lamb",
        "a_16_bit_weight": "kernels-dtype1",
        "compact_state_has": "lamb|bfloat16",
    },
}
"""What is left out as well in Triton's interpreter."""


def is_left_out(node_id):
    tables = [LEFT_OUT, TOO_SLOW_TO_INTERPRET] if "TRITON_INTERPRET" in os.environ else [LEFT_OUT]
    file, _, test = node_id.removeprefix("tests/").partition("::test_")
    name, _, case = test.partition("[")
    return any(
        f"{name}(".startswith(start) and re.search(pattern, case)
        for table in tables
        for start, pattern in table.get(file, {}).items()
    )
