"""Which tests run again on other Pythons and on Windows.

`make test` runs every test. Another environment runs only the tests that can come out differently
there, which are the tests that exercise:

- on another Python: syntax trees, bytecode, asyncio, threads, signals, pickling, pathlib, another
  part of the standard library that changes (argparse, csv, re, zipfile), or a dependency, since the
  oldest Python has each dependency at its lowest version
- on Windows: files, locks, paths, line ends, processes, Ctrl-C or the console

Arithmetic is the same everywhere. So is a test that takes code which other tests reach through very
many more inputs or histories. Other Pythons also leave out the tests that are marked `slow`.

Only the main environment has the `dev` extra, so the others leave out the tests that need it.

Files are named without their folders. A new file runs on other Pythons unless it is listed here,
and on Windows only if it is listed here.
"""

FILES_THE_SAME_EVERYWHERE = {
    "test_agreement.py",
    "test_apis.py",
    "test_docs.py",
    "test_folder_notes.py",
    "test_gate.py",
    "test_history.py",
    "test_history_of_judges.py",
    "test_history_of_updates.py",
    "test_labels_in_figures.py",
    "test_local_models.py",
    "test_metrics.py",
    "test_reader.py",
    "test_report_heading.py",
    "test_sequential.py",
    "test_statistics.py",
    "test_stopped.py",
    "test_votes.py",
    "test_writers.py",
}
TESTS_THE_SAME_EVERYWHERE = {
    "test_a_log_cut_at_any_byte_restores_every_whole_output",
    "test_a_record_inside_a_value_is_never_read_as_one_even_after_damage",
    "test_a_small_value_with_a_huge_stored_form_is_refused",
    "test_any_changed_byte_or_cut_of_the_snapshot_changes_nothing",
    "test_any_history_of_edited_files_ends_like_a_fresh_run",
    "test_any_history_of_unseen_edits_ends_like_a_fresh_run",
    "test_each_revision_of_merged_shards_reads_as_if_they_had_shared_a_folder",
    "test_every_revision_reads_as_it_did_before_the_merge",
    "test_no_flipped_bit_gives_a_wrong_value",
    "test_the_harness_catches_a_removed_sync",
}
# The lowest openai that we allow has no Responses API, and genai-prices needs Python 3.11.
TESTS_THAT_NEED_NEWER_LIBRARIES = {
    "test_the_price_table_sizes_a_batch_with_no_token_limit",
    "test_a_conversation_that_the_provider_has_forgotten_starts_again",
    "test_an_id_that_the_provider_never_knew_is_the_tasks_own_error",
}

FILES_THAT_NEED_DEV = {"test_frameworks.py", "test_other_tools.py", "test_programs.py"}
# In test_clients.py, a test with the fixture `client` runs once for each HTTP library.
CLIENTS_THAT_NEED_DEV = {"dspy", "async dspy"}
CLIENTS_FOR_WINDOWS = {"httpx2", "async httpx2", "urllib"}

FILES_FOR_WINDOWS = {
    "test_buckets.py",
    "test_checkpointer.py",
    "test_commands.py",
    "test_files.py",
    "test_golden.py",
    "test_kills.py",
    "test_recovery.py",
    "test_run.py",
    "test_safeguards.py",
    "test_shards.py",
    "test_systems.py",
    "test_values.py",
}
# These files are mostly about which records count. Only the tests named here depend on the system.
PARTS_FOR_WINDOWS = {
    "test_clients.py": {
        "test_a_lost_connection_raises_what_it_does_without_a_run",
        "test_a_stream_is_passed_on_as_it_arrives_and_then_replayed",
        "test_a_stream_that_is_closed_early_is_not_saved",
    },
    "test_hooks.py": {"test_no_library_is_imported_and_one_that_a_task_imports_is_recorded"},
    "test_images.py": {
        "test_the_command_finds_images_beside_the_dataset_and_notices_another_folder",
    },
    "test_labels.py": {
        "test_damage_to_one_copy_loses_nothing_and_is_reported",
        "test_labels_given_from_several_threads_during_a_run_are_in_its_result",
        "test_many_label_files_are_read_from_a_cache_that_hides_no_change",
    },
    "test_merge.py": {
        "test_a_damaged_run_merges_into_a_sound_one",
        "test_a_merge_goes_only_into_a_new_folder",
        "test_the_shards_of_separate_machines_join_into_the_whole_run",
    },
    "test_snapshot.py": {
        "test_a_run_of_the_first_format_gets_one_at_its_next_resume",
        "test_an_export_has_a_column_that_only_its_last_row_has",
        "test_large_values_share_one_file",
        "test_readers_write_no_snapshot_and_a_resume_does",
    },
    "test_table.py": {"test_a_reader_in_another_process_learns_which_rows_have_changed"},
}
# The other cases of these tests ask the same of the system.
ONE_CASE_FOR_WINDOWS = {
    "test_a_killed_run_resumes_from_any_folder_and_keeps_its_limit": "tasks.py",
    "test_a_project_of_each_format_resumes_and_then_notices_edits": "1",
    "test_an_agent_of_each_format_reads_whole_and_updates_at_no_cost": "3",
    "test_an_examples_own_file_costs_only_its_own_call": "1-list",
    "test_an_export_has_a_column_that_only_its_last_row_has": "parquet",
    "test_an_example_that_kills_the_process_is_set_aside_until_a_rerun": (
        "os.kill(os.getpid(), 9)-8"
    ),
    "test_gsm8k_killed_five_times_gives_the_published_count": "published-175b_verification",
}


def file_can_differ(name, on_windows):
    if on_windows:
        return name in FILES_FOR_WINDOWS or name in PARTS_FOR_WINDOWS
    return name not in FILES_THE_SAME_EVERYWHERE | FILES_THAT_NEED_DEV


def _has_client(item):
    return item.path.name == "test_clients.py" and "client" in item.fixturenames


def item_can_differ(item, on_windows):
    if item.originalname in TESTS_THE_SAME_EVERYWHERE | TESTS_THAT_NEED_NEWER_LIBRARIES:
        return False
    client = item.callspec.params["client"] if _has_client(item) else None
    if not on_windows:
        return client not in CLIENTS_THAT_NEED_DEV
    if client and client not in CLIENTS_FOR_WINDOWS:
        return False
    if item.get_closest_marker("posix"):
        return False
    part = PARTS_FOR_WINDOWS.get(item.path.name)
    if part and item.originalname not in part:
        return False
    case = ONE_CASE_FOR_WINDOWS.get(item.originalname)
    return case is None or item.callspec.id == case
