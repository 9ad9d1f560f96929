from sapwood.config.base import Section


class RemoteSamplerConfig(Section):
    pass
