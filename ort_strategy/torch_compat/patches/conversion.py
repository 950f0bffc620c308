"""All the patches that hold while Dynamo converts one of our frames."""

import contextlib
from collections.abc import Iterator

from ort_strategy.torch_compat.patches import (
    absences,
    chunks,
    fixes,
    grad_modes,
    hook_guards,
    identity,
    late_reads,
    lengths,
    library_globals,
    numpy_calls,
    older_releases,
    python_state,
    recurrent_layers,
    side_effects,
    speedups,
)

_PATCHES = (
    chunks.chunk_loops_of_any_length,
    chunks.results_written_to_slices,
    fixes.convolutions_of_any_batch,
    fixes.functions_may_return_none,
    fixes.no_advice_on_dynamos_settings,
    fixes.scripts_isinstance_traced,
    fixes.traces_released,
    fixes.triton_kernels_between_graphs,
    fixes.tuples_keep_their_items,
    fixes.unused_lookups_kept,
    grad_modes.grad_modes_as_objects,
    hook_guards.one_guard_for_no_hooks,
    identity.aliases_between_scopes_guarded,
    identity.compared_objects_marked,
    identity.implicit_comparisons_marked,
    identity.items_of_dictionaries_marked,
    identity.keys_marked,
    late_reads.late_reads_stay_in_python,
    lengths.longest_lengths_are_inputs,
    library_globals.patched_functions_inlined,
    library_globals.standard_library_guarded,
    numpy_calls.numpy_traced_only_for_scalars,
    older_releases.exceptions_keep_their_arguments,
    older_releases.functions_allowed_in_config,
    older_releases.numbers_on_classes_guarded,
    older_releases.truth_comes_from_the_type,
    # A later patch wraps an earlier one. These must see a lookup before `older_releases` raises its error.
    absences.instance_dictionaries_guarded,
    absences.missing_attributes_guarded,
    absences.missing_keys_guarded,
    absences.missing_names_stay_in_python,
    python_state.cached_functions_keep_their_results,
    python_state.deleted_weights_stay_in_python,
    python_state.deques_keep_their_bound,
    python_state.functions_keep_their_backward,
    python_state.generators_not_rewound,
    python_state.legacy_constructors_take_sizes,
    python_state.python_draws_its_own_numbers,
    python_state.reordering_stays_in_python,
    recurrent_layers.dropout_between_recurrent_layers,
    recurrent_layers.lstm_states_keep_their_shape,
    recurrent_layers.lstms_of_any_length,
    recurrent_layers.unpacking_stays_in_python,
    side_effects.checkpoints_may_lend_attributes,
    speedups.quick_tracing,
    speedups.sizes_read_directly,
)


@contextlib.contextmanager
def dynamo_patched() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for each in _PATCHES:
            stack.enter_context(each())
        yield
