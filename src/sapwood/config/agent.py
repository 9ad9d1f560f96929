from sapwood.config.base import Section


class AgentConfig(Section):
    pass
