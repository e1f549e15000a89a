"""The iam module, as the real provider plans it, and against what a broker really calls."""


def test_the_role_allows_the_calls_that_the_broker_makes_and_no_others(
    workspace, cloud, broker, boot
):
    vm = boot(attributes={"app/version": "1"}, metadata={"bootstrap-proof": "serial"})
    assert broker.wait("app/version", vm).status_code == 200
    called = {call.method.replace("aggregatedList", "list") for call in cloud.calls()}

    plan = workspace("modules/iam").plan(project="acme-ops", watched_projects=["a-1", "b-2"])

    planned = {each["address"]: each["change"]["after"] for each in plan["resource_changes"]}
    assert len(planned) == 5
    assert planned["google_service_account.broker"]["project"] == "acme-ops"
    for watched in ("a-1", "b-2"):
        role = planned[f'google_project_iam_custom_role.broker["{watched}"]']
        member = planned[f'google_project_iam_member.broker["{watched}"]']
        assert set(role["permissions"]) == {f"compute.instances.{method}" for method in called}
        assert role["project"] == member["project"] == watched
        assert member["member"].startswith("serviceAccount:bootstrap-broker@acme-ops.")
