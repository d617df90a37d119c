from offerd.net.libprocess.ordering import REMEMBERED_SECONDS, LinkOrder

REGISTER, UPDATE = b"mesos.internal.ReregisterSlaveMessage", b"mesos.internal.StatusUpdateMessage"


def test_a_registration_is_remembered_as_long_as_an_older_link_can_live():
    now = 0
    order = LinkOrder(lambda: now)
    assert order.admits("early", 5, REGISTER)
    now = REMEMBERED_SECONDS - 1
    assert order.admits("late", 6, REGISTER)
    assert not order.admits("early", 4, UPDATE)
    now = REMEMBERED_SECONDS + 1
    assert order.admits("another", 7, REGISTER)
    assert order.admits("early", 4, UPDATE)
    assert not order.admits("late", 4, UPDATE)
