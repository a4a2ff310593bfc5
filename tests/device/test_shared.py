"""Tests of the other lanes, with the stand-in as the default device."""

# ruff: noqa: F401

from tests.core.test_async import (
    test_a_checkpoint_holds_the_values_at_its_call_while_training_goes_on,
    test_a_load_waits_for_the_write,
    test_replicas_copy_only_their_share,
)
from tests.core.test_paths import test_save_file_gathers_shards_into_either_format
from tests.state.test_accounting import test_parts_of_a_sharded_model_are_saved_and_loaded_whole
from tests.state.test_fingerprint import (
    test_it_is_the_function_that_checkpoints_rely_on,
    test_nans_are_told_apart_by_their_payloads_alone,
    test_only_the_values_count,
)
from tests.state.test_items import test_a_dict_is_restored_in_place_to_what_was_saved
from tests.state.test_modules import (
    test_a_model_of_another_dtype_takes_the_values_cast,
    test_every_dtype_and_memory_layout_returns_in_place,
    test_tied_weights_stay_tied_and_fill_an_untied_model,
)
from tests.state.test_optimizers import (
    test_a_parameter_outside_every_module_resumes,
    test_a_save_before_the_first_step_changes_nothing,
    test_a_scheduler_a_scaler_and_an_ema_resume,
    test_lbfgs_resumes_with_its_history,
)
from tests.state.test_replicas import (
    test_each_rank_gets_its_own_and_all_else_the_first_replicas,
    test_local_sgd_resumes_exactly,
    test_only_what_differs_is_copied_and_stored_again_and_no_exchange_is_added,
)
from tests.state.test_wrappers import (
    test_a_rollback_in_the_same_process_repeats_the_run_in_the_same_memory,
    test_resume_is_exact,
)
