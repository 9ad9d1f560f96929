from sapwood.config.base import Section


class ControlConfig(Section):
    pass
