"""The verdict on a gang that does not fit now."""

from gpumuster.model.cluster import Cluster
from gpumuster.model.plan import Plan
from gpumuster.planning import causes, wording
from gpumuster.planning.hosts import Host, hosts_of, nodes_to_come
from gpumuster.planning.job import Job
from gpumuster.planning.search import Search


def refusal(job: Job, cluster: Cluster, hosts: list[Host], search: Search, *, is_proven: bool) -> Plan:
    """Return the first verdict that holds. Each needs proof that the ones before it do not."""
    to_come = nodes_to_come(cluster, job)
    if is_proven and to_come:
        grown = search.fits(job, hosts_of([*cluster.nodes, *to_come], job))
        if grown:
            return Plan(verdict="scaling", causes=wording.with_growth(causes.explain(job, hosts), cluster, "scaling"))
        is_proven = grown is not None
    is_idle = not any(node.used for node in cluster.nodes)
    idle = hosts if is_idle and not to_come else hosts_of([*cluster.nodes, *to_come], job, idle=True)
    once_idle = (False if is_proven else None) if is_idle else Search(search.levels).fits(job, idle)
    if once_idle is False:
        return Plan(verdict="never", causes=causes.explain(job, idle, is_idle=True))
    if once_idle and is_proven:
        return Plan(verdict="busy", causes=wording.with_growth(causes.explain(job, hosts), cluster, "busy"))
    return Plan(verdict="unknown", causes=(wording.out_of_budget(is_refused_now=is_proven),))
