from harness.waiting import becomes


def give_back_all_offers(cluster, framework):
    """Decline until the master lists no offer, since some may still be on their way to the framework."""

    def outstanding():
        if held := framework.held():
            framework.decline(held)
        return [it["offers"] for it in cluster.master.get("/state")["frameworks"] if it["id"] == framework.id]

    framework.call("SUPPRESS")
    becomes(outstanding, [[]])
