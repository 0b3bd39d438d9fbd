from smolagents import OpenAIServerModel, ToolCallingAgent, tool


def answer_sync(prompt, search):
    @tool
    def search_orders(query: str) -> str:
        """Search the orders.

        Args:
            query: What to look for.
        """
        return search(query)

    agent = ToolCallingAgent([search_orders], OpenAIServerModel("gpt-4o-mini"), max_steps=100, verbosity_level=-1)
    return str(agent.run(prompt))
