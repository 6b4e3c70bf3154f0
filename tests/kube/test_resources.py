import pytest

from torchrelay.kube import KubeError, Resource

PODS = Resource("v1", "pods")


def test_paths():
    assert PODS.path() == "/api/v1/pods"
    assert PODS.path("ns", "a b?#%", "log") == "/api/v1/namespaces/ns/pods/a%20b%3F%23%25/log"
    assert Resource("kubeflow.org/v1", "jobs").path(name="a") == "/apis/kubeflow.org/v1/jobs/a"


@pytest.mark.parametrize("bad", ["", ".", "..", "a/status", "../b"])
def test_no_segment_can_address_something_else(bad):
    for parts in ((bad,), ("ns", bad), ("ns", "a", bad)):
        with pytest.raises(KubeError, match="not a valid"):
            PODS.path(*parts)


def test_a_subresource_is_not_taken_for_a_name():
    with pytest.raises(KubeError, match="needs an object's name"):
        PODS.path("ns", None, "status")
