from sapwood.config.base import Section


class ClusterConfig(Section):
    pass
