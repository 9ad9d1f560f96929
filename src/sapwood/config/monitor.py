from sapwood.config.base import Section


class MonitorConfig(Section):
    pass
