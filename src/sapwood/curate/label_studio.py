"""The few calls of Label Studio's HTTP API that pairwise labelling needs."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import httpx

from sapwood.errors import ConfigError, RunError

PAGE_TASKS = 500
CONTROL = "preference"
LABEL_CONFIG = f"""<View>
  <Style>
    .pair {{ display: grid; grid-template-columns: 1fr 1fr; gap: 1em; }}
    .answer {{ min-width: 0; border: 1px solid #8886; border-radius: 4px; }}
    .lsf-htx-richtext {{ white-space: pre-wrap !important; }}
  </Style>
  <Header value="Prompt" size="5"/>
  <Text name="prompt" value="$prompt"/>
  <Header value="Click the better answer, then Submit. Skip if neither is better." size="5"/>
  <View className="pair">
    <View className="answer"><Text name="answer1" value="$answer1"/></View>
    <View className="answer"><Text name="answer2" value="$answer2"/></View>
  </View>
  <Pairwise name="{CONTROL}" toName="answer1,answer2"/>
</View>"""


class Unreachable(RunError):
    """Label Studio did not answer, which may pass."""


class LabelStudio:
    def __init__(self, url: str, key: str) -> None:
        self.url = url.rstrip("/")
        self._key = key.strip()
        self._personal = self._key.count(".") == 2  # a personal token is a JWT, traded for short-lived ones
        self._http = httpx.Client(base_url=self.url, timeout=120, headers={"Authorization": f"Token {self._key}"})

    def close(self) -> None:
        self._http.close()

    def find_project(self, title: str) -> int | None:
        named = [each for each in self._pages("/api/projects/", "results", title=title) if each["title"] == title]
        if not named:
            return None
        project = min(named, key=lambda each: each["id"])
        if project["parsed_label_config"].get(CONTROL, {}).get("to_name") != ["answer1", "answer2"]:
            raise ConfigError(f"{self.url} has another kind of project named {title!r}. Change project_name_prefix.")
        return project["id"]

    def create_project(self, title: str) -> int:
        return self._call("POST", "/api/projects/", json={"title": title, "label_config": LABEL_CONFIG})["id"]

    def add_tasks(self, project: int, tasks: list[dict[str, str]]) -> None:
        self._call("POST", f"/api/projects/{project}/import", json=[{"data": task} for task in tasks])

    def tasks(self, project: int) -> Iterator[dict[str, Any]]:
        return self._pages("/api/tasks/", "tasks", project=project, fields="all")

    def _pages(self, path: str, key: str, **query: Any) -> Iterator[dict[str, Any]]:
        for number in count(1):
            page = self._call("GET", path, params={**query, "page": number, "page_size": PAGE_TASKS})
            yield from page[key]
            if not page[key] or (not page["next"] if "next" in page else number * PAGE_TASKS >= page["total"]):
                return

    def _call(self, method: str, path: str, **content: Any) -> Any:
        try:
            response = self._http.request(method, path, **content)
            if response.status_code in (401, 403) and self._personal:
                self._http.headers.pop("Authorization", None)
                fresh = self._http.post("/api/token/refresh/", json={"refresh": self._key})
                if fresh.is_success:
                    self._http.headers["Authorization"] = f"Bearer {fresh.json()['access']}"
                    response = self._http.request(method, path, **content)
        except httpx.TransportError as error:
            raise Unreachable(
                f"Cannot reach Label Studio at {self.url} ({type(error).__name__}). Start it, or correct api_url."
            ) from None
        if response.status_code in (401, 403):
            raise ConfigError(f"Label Studio at {self.url} refused the key. Set api_key or LABEL_STUDIO_API_KEY.")
        if not response.is_success or "json" not in response.headers.get("content-type", ""):
            kind = Unreachable if response.is_server_error else RunError
            raise kind(
                f"Label Studio answered {method} {self.url}{path} with {response.status_code}: {response.text:.200}"
            )
        return response.json()
