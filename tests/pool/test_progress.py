"""What a pool remembers of its latest job."""

from h3_core.pool.progress import Activity


def stages_after(activity, *names):
    for name in names:
        with activity.stage(name):
            pass
    return list(activity.seconds)


def test_going_back_to_an_earlier_stage_begins_a_new_job():
    assert stages_after(Activity(), "encode", "sample", "decode", "sample") == ["sample"]


def test_a_named_job_lasts_through_stages_in_any_order_until_the_name_changes():
    activity = Activity()
    activity.job_id = lambda: "first prompt"
    assert stages_after(activity, "encode", "start", "decode", "decode", "encode") == ["encode", "start", "decode"]
    activity.job_id = lambda: "second prompt"
    assert stages_after(activity, "decode") == ["decode"]
