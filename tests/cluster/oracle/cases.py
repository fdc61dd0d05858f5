"""Makes up pods and their claims, as people write them: right, wrong and too greedy."""

from dataclasses import dataclass, field

GPU, MIG = "gpu.nvidia.com", "mig.nvidia.com"
ATTRIBUTES, CAPACITY = f"device.attributes['{GPU}']", f"device.capacity['{GPU}']"
PLACE = "device.attributes['resource.kubernetes.io']"
PRODUCTS = [*["A100", "H100"] * 4, "L4", "H200", "B200", "T4", "V100"]
PROFILES = [*["1g.5gb", "2g.10gb", "3g.20gb"] * 2, "7g.40gb", "1g.18gb", "3g.71gb", "4g.71gb", "9g.99gb"]


@dataclass(frozen=True)
class Case:
    name: str
    # Each claim's `devices`, in the shape of v1.
    claims: list
    spec: dict = field(default_factory=dict)
    resources: dict = field(default_factory=dict)


def exactly(device_class=GPU, *selectors, **more):
    return {"deviceClassName": device_class, "selectors": [{"cel": {"expression": each}} for each in selectors]} | more


def claim(*requests, **more):
    named = (each if "firstAvailable" in each else {"exactly": each} for each in requests)
    return {"requests": [{"name": f"r{n}"} | each for n, each in enumerate(named)]} | more


def on(pool):
    return {"nodeSelector": {"pool": pool}, "tolerations": [{"key": "shared", "operator": "Exists"}]}


def selector(random):
    product, other = random.sample(PRODUCTS, 2)
    size, major = random.choice(["20Gi", "40Gi", "80G", "81920Mi", "200Gi"]), random.choice([7, 8, 8, 9, 10])
    return random.choice(
        [
            f"{ATTRIBUTES}.productName.matches('(?i).*{product.lower()}.*')",
            f"{ATTRIBUTES}.productName.lowerAscii().contains('{product.lower()}')",
            f"cel.bind(gpu, {ATTRIBUTES}, gpu.productName.contains('{product}') && gpu.type != 'monitor')",
            f"['{product}', '{other}'].exists(name, {ATTRIBUTES}.productName.contains(name))",
            f"{ATTRIBUTES}.productName.find('[A-Z][0-9]+') == '{product}'",
            f"[{major}, {ATTRIBUTES}.cudaComputeCapability.major()].max() > {major}",
            f"sets.contains([8, {major}], [{ATTRIBUTES}.cudaComputeCapability.major()])",
            f"{ATTRIBUTES}.architecture in ['Hopper', 'Blackwell']",
            f"{ATTRIBUTES}.cudaComputeCapability.major() >= {major}",
            f"{ATTRIBUTES}.cudaComputeCapability.isGreaterThan(semver('{major}.0.0'))",
            f"{ATTRIBUTES}.cudaComputeCapability == semver('{major}.0.0')",
            f"{CAPACITY}.memory.compareTo(quantity('{size}')) >= 0",
            f"{CAPACITY}.memory.sub(quantity('1Gi')).isLessThan(quantity('{size}'))",
            f"{CAPACITY}.memory.asInteger() / 1073741824 > {random.choice([20, 79, 80])}",
            f"{PLACE}.numaNode == {random.randint(0, 2)}",
            f"{ATTRIBUTES}.?profile.orValue('whole') != '{random.choice(['whole', *PROFILES])}'",
            f"has({ATTRIBUTES}.color) && {ATTRIBUTES}.color == 'green'",
            f"'example.com' in device.attributes || {ATTRIBUTES}.productName.contains('{product}')",
            f"!has(device.attributes['example.com'].rack) && {ATTRIBUTES}.productName.contains('{product}')",
            # The rest fail on some devices, or on all.
            f"{ATTRIBUTES}.{random.choice(['productname', 'model', 'memory', 'profile', 'numaNode'])} == 'x'",
            f"{ATTRIBUTES}.productName.contains('{product}') || {ATTRIBUTES}.profile == '1g.5gb'",
            f"{CAPACITY}.memory.isGreaterThan(quantity('40GB'))",
            f"{ATTRIBUTES}.cudaComputeCapability >= {major}",
            f"{ATTRIBUTES}.cudaComputeCapability == '{major}.0.0'",
        ]
    )


def request(random, cluster):
    is_mig = random.random() < 0.3
    selectors = [selector(random) for _ in range(random.choice([0, 0, 0, 1] if is_mig else [0, 0, 1, 1, 1, 1, 2]))]
    if is_mig and random.random() < 0.8:
        selectors.append(f"{ATTRIBUTES}.profile == '{random.choice(PROFILES)}'")
    more = {"count": random.choice([1, 1, 1, 2, 3] if is_mig else [1, 1, 2, 2, 3, 3, 4, 4, 8, 9])}
    if random.random() < 0.07:
        more = {"allocationMode": "All"}
    if cluster.all_gates and random.random() < 0.15:
        more["tolerations"] = [{"key": f"{GPU}/{random.choice(['unhealthy', 'cordoned'])}", "operator": "Exists"}]
    return exactly(MIG if is_mig else GPU, *selectors, **more)


def any_claim(random, cluster):
    requests = [request(random, cluster) for _ in range(random.choice([1, 1, 1, 1, 2]))]
    if cluster.minor > 32 and random.random() < 0.12:
        requests[0] = {"firstAvailable": [{"name": name} | request(random, cluster) for name in "ab"]}
    if random.random() > 0.2:
        return claim(*requests)
    kind = random.choice(["matchAttribute"] * 3 + ["distinctAttribute"] * cluster.all_gates)
    names = [f"{GPU}/parentUUID", f"{GPU}/productName", f"{GPU}/numa", f"{GPU}/uuid"]
    names += ["resource.kubernetes.io/numaNode", "resource.kubernetes.io/pcieRoot"] * 2
    return claim(*requests, constraints=[{kind: random.choice(names)}])


def shares(random):
    wants = [{}, {"shares": "2"}, {"shares": "5"}, {"memory": "200Gi"}, {"memory": "10Gi"}, {"memory": "20Gi"}]
    asked = [random.choice([*wants, {"cores": "1"}]) for _ in range(random.choice([1, 1, 2, 3]))]
    more = {"count": random.choice([1, 1, 1, 2, 3, 8])}
    return claim(*(exactly(capacity={"requests": each}, **more) if each else exactly(**more) for each in asked))


def partitions(random):
    """Several devices that draw on the same counters, often of one GPU."""

    def one():
        profile = random.choice(["1g.18gb", "1g.18gb", "2g.35gb", "3g.71gb", "4g.71gb", None])
        wanted = (MIG, f"{ATTRIBUTES}.profile == '{profile}'") if profile else (GPU,)
        return exactly(*wanted, count=random.choice([1, 1, 1, 2, 3]))

    constraints = random.choice([[], [{"matchAttribute": f"{GPU}/parentUUID"}]])
    return claim(*(one() for _ in range(random.choice([1, 2, 2, 3]))), constraints=constraints)


def placement(random, pools):
    def affinity(key, operator, *values):
        term = {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        return {"affinity": {"nodeAffinity": required}}

    apart = {"labelSelector": {"matchLabels": {"apart": "yes"}}, "topologyKey": "pool"}
    return random.choice(
        [
            *[{}] * 14,
            *({"nodeSelector": {"pool": pool}} for pool in [*random.choices(pools, k=3), "full", "failing"]),
            affinity("pool", "In", *random.sample(pools, 2)),
            affinity("pool", "NotIn", *random.sample(pools, 2)),
            affinity("gpus", "Gt", "3"),
            affinity("zone", "Exists"),
            {"tolerations": [{"key": "reserved", "operator": "Exists"}]},
            *({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": n}}]} for n in ("absent", "local")),
            {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}},
        ]
    )


def any_case(name, random, cluster, machines):
    shared = [machine.name for machine in machines if machine.sharing.shares]
    if shared and random.random() < 0.12:
        return Case(name, [shares(random)], on(random.choice(shared)))
    dynamic = [machine.name for machine in machines if machine.sharing.dynamic_mig]
    if dynamic and random.random() < 0.25:
        return Case(name, [partitions(random)], on(random.choice(dynamic)))
    claims = [any_claim(random, cluster) for _ in range(random.choice([*[1] * 9, 2]))]
    spec = placement(random, [machine.name for machine in machines if machine.name not in shared])
    return Case(name, claims, spec, {"cpu": random.choice(["0"] * 20 + ["500m", "12", "24", "64"])})
