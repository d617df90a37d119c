from harness.waiting import becomes


def give_back_all_offers(cluster, framework):
    """Some may still be on their way to it."""

    def outstanding():
        if held := framework.held():
            framework.decline(held)
        return [it["offers"] for it in cluster.master.get("/state")["frameworks"] if it["id"] == framework.id]

    framework.call("SUPPRESS")
    becomes(outstanding, [[]])
